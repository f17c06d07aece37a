"""Each format as a whole layer, on each generation's path: its twins against arithmetic, its kernels against them."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from quickdit.engine.files.layer_reader import seeded
from quickdit.engine.formats import QUANTIZED
from quickdit.engine.formats.precision import Rows
from quickdit.kernels.common.nibbles import pack, unpack, unpack_signed
from quickdit.kernels.gemm import Epilogue
from quickdit.kernels.gpu import CPU, TUNINGS
from quickdit.kernels.operations import fused, twins
from quickdit.kernels.selfcheck import Use, attention_check, fault_of
from quickdit.tests.support.devices import (
    DEVICE,
    PATHS,
    every_epilogue,
    every_path,
    randn,
)
from quickdit.tests.support.measures import relative_error

every_format = pytest.mark.parametrize("precision", QUANTIZED)
# Rounding errs by a step / sqrt(12). A step is 3.5 deviations / 127, 2^-3.5 of a value, or 2.5 deviations / 7.5.
ERRORS = {"int8": 0.009, "mxfp8": 0.028, "int4": 0.075, "int4-a4": 0.11, "nvfp4": 0.085}


def layer_on(ops, precision, epilogue, m, n, k, dtype):
    """Its output inside a margin, and what it would be with unrounded activations."""
    torch.manual_seed(1)
    weight = QUANTIZED[precision].quantize(randn(n, k) * randn(n, 1) / k**0.5)
    x, out = randn(m, k + 256, dtype=dtype)[:, :k] * 3 + 1, randn(m + 2, n + 32, dtype=dtype) / 9
    modulation = randn(k, dtype=dtype) / 3 if epilogue in (Epilogue.STORE, Epilogue.SWIGLU) else None
    vector = None if modulation is not None else randn(n, dtype=dtype)
    rows = x.float() if modulation is None else F.layer_norm(x.float(), [k], eps=1e-6) * (1 + modulation.float())
    y, expected = rows @ weight.dequantize().T, out.float().clone()
    inside = slice(1, -1), slice(16, 16 + (n // 2 if epilogue is Epilogue.SWIGLU else n))
    if epilogue is Epilogue.SWIGLU:
        y = F.silu(y[:, : n // 2]) * y[:, n // 2 :]
    elif vector is not None:
        y = y + vector if epilogue is Epilogue.BIASED else expected[inside] + vector * y
    expected[inside] = y
    weight.arrange(ops, epilogue).apply(ops, Rows(x, modulation, 1e-6), out[inside], vector)
    return out, expected


@every_format
def test_a_weight_errs_as_its_steps_say_at_any_size_and_zeros_stay(precision):
    weight = randn(192, 768)
    weight[5] = 0
    for size in (1e-12, 1, 1e9):
        decoded = QUANTIZED[precision].quantize(weight * size).dequantize()
        assert ERRORS[precision] / 2 < relative_error(decoded, weight * size) < ERRORS[precision]
        assert not decoded[5].any()
    assert not QUANTIZED[precision].quantize(weight * 0).dequantize().any()


@every_format
def test_quantizing_gives_the_same_bits_and_leaves_the_global_generator_alone(precision):
    weight, state = randn(128, 512), torch.get_rng_state()
    first = QUANTIZED[precision].quantize(weight)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    assert all(map(torch.equal, first, QUANTIZED[precision].quantize(weight)))


@every_format
@pytest.mark.parametrize("size", [0, 0.003, 0.03, 0.1, 0.3])
def test_an_edit_of_any_size_survives_and_a_small_one_adds_little_noise(precision, size):
    before = QUANTIZED[precision].quantize(randn(1024, 1024))
    weight, change = before.dequantize(), randn(1024, 16) @ randn(16, 1024) / 4 * size
    moved = before.edited(weight + change, seeded(DEVICE, "layer")).dequantize() - weight
    if size:
        assert 0.9 < (moved * change).sum() / change.square().sum() < 1.1
    # Dither errs by sqrt(change * step), and never by more than 1.42 times as much as rounding to nearest.
    assert (moved - change).std() < min(1.6 * ERRORS[precision], 0.004 + (3.5 * ERRORS[precision] * size) ** 0.5)


@every_format
def test_a_small_edit_survives_beside_rows_that_it_changes_wholly(precision):
    sizes = torch.ones(1024, 1, device=DEVICE)
    sizes[5], sizes[700] = 0.002, 0
    before = QUANTIZED[precision].quantize(randn(1024, 1024) * sizes)
    weight, change = before.dequantize(), randn(1024, 16) @ randn(16, 1024) / 400
    moved = before.edited(weight + change, seeded(DEVICE, "layer")).dequantize() - weight
    assert 0.9 < (moved * change).sum() / change.square().sum() < 1.1
    assert relative_error(moved[[5, 700]], change[[5, 700]]) < 0.2


@pytest.mark.parametrize("precision, bound", [("int4-a4", 0.02), ("nvfp4", 0.002)])
def test_the_branch_takes_a_weights_largest_directions(precision, bound):
    """What is left is the branch's own rounding to INT8, which INT4's one step a row is too coarse to make up."""
    weight = randn(256, 16) @ randn(16, 512) + randn(256, 512) / 100
    assert relative_error(QUANTIZED[precision].quantize(weight).dequantize(), weight) < bound


@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_torchs_defaults_change_no_weight_and_fail_no_check(precision, dtype):
    kind, weight, ops = QUANTIZED[precision], randn(64, 256), replace(twins(CPU))
    checks = kind.checks(CPU, torch.bfloat16, [Use(Epilogue.SWIGLU, 8192, True), Use(Epilogue.BIASED, 256)])

    def weights():
        return [*(first := kind.quantize(weight)), *first.edited(weight * 1.01, seeded(DEVICE, "layer"))]

    expected = weights()
    torch.set_default_dtype(dtype)
    try:
        with torch.device("meta"):
            assert not any(fault_of(ops, DEVICE, check) for check in [*checks, attention_check(torch.float32)])
        assert all(map(torch.equal, weights(), expected))
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_even_column_is_the_low_nibble():
    packed = pack(torch.tensor([[1, -2] * 32]))
    assert (packed[0, 0], unpack(packed)[0, :2].tolist()) == (0xE1, [1, 14])
    assert unpack_signed(packed)[0, :2].tolist() == [1, -2]


@pytest.mark.parametrize("precision, tuning", PATHS.values(), ids=PATHS)
@every_epilogue
def test_twins_err_only_by_rounding_the_activations(precision, tuning, epilogue):
    found, expected = layer_on(twins(tuning), precision, epilogue, 67, 2304, 512, torch.float32)
    activations = "int8" if "int8_gemm" in QUANTIZED[precision].kernels(tuning) else precision
    assert relative_error(found, expected) < 2.4 * ERRORS[activations]


@every_path
@every_epilogue
def test_kernels_equal_twins_and_write_nothing_else(precision, tuning, epilogue):
    sizes = [(3, 128, 256), (131, 256, 512), *[(1, 384, 4096), (2177, 512, 12288)] * (DEVICE.type == "cuda")]
    for size, dtype in zip(sizes, [torch.float32, *[torch.bfloat16] * 3], strict=False):
        (found, _), (expected, _) = (layer_on(ops(tuning), precision, epilogue, *size, dtype) for ops in (fused, twins))
        assert relative_error(found, expected) < 0.02  # another order of summing tips a few roundings
        assert torch.equal(found[[0, -1]], expected[[0, -1]])
        assert torch.equal(found[:, [15, -16]], expected[:, [15, -16]])


def test_expanding_gives_its_twins_bits_for_every_step():
    packed, codebooks = torch.randint(256, (128, 256), dtype=torch.uint8).to(DEVICE), randn(2, 16)
    steps = torch.arange(128 * 32).view(128, 32).to(DEVICE, torch.uint8)
    steps[steps & 127 == 127] = 0  # NaN, which loading refuses
    assert torch.equal(*(ops(TUNINGS[86]).expand_int4(packed, steps, codebooks) for ops in (fused, twins)))
