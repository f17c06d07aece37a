"""Single layers at the real models' widths, many of which are no power of two times a few groups of 256."""

import pytest
import torch

from quickdit.engine.formats import QUANTIZED
from quickdit.engine.single_layers import fits_kernels, quantized_linear, use_of
from quickdit.kernels.operations import DECLARED, fused, operations_for, twins
from quickdit.kernels.selfcheck import fault_of
from quickdit.tests.support.devices import DEVICE, TUNINGS, can_run, every_path, needs_gpu, randn
from quickdit.tests.support.family_widths import SHAPES
from quickdit.tests.support.measures import relative_error

# Without a GPU, each width is built anew by g++. These have 21, 35 and 54 groups.
WIDTHS = sorted({k for _, k in filter(fits_kernels, SHAPES)}) if DEVICE.type == "cuda" else [5376, 8960, 13824]
# What rounding the activations may cost: half as much again as a step / sqrt(12), for steps as in test_precisions.py.
ERRORS = {"int8": 0.015, "mxfp8": 0.04, "int4": 0.015, "int4-a4": 0.16, "nvfp4": 0.13}


def test_only_the_modulation_of_minimax_h3_does_not_fit_the_kernels():
    assert [shape for shape in SHAPES if not fits_kernels(shape)] == [(96768, 2688)]


@pytest.mark.slow
@every_path
@pytest.mark.parametrize("k", WIDTHS)
def test_a_layer_is_right_up_to_its_last_group_and_passes_its_self_check(precision, tuning, k):
    kernels = [DECLARED[name].kernel_for(tuning) for name in QUANTIZED[precision].kernels(tuning)]
    if DEVICE.type == "cpu" and any(isinstance(kernel, str) for kernel in kernels):
        pytest.skip("Triton's interpreter would take up to a minute")
    weight, bias = QUANTIZED[precision].quantize(randn(128, k) / k**0.5), randn(128, dtype=torch.bfloat16) / 20
    x = randn(4, k + 256, dtype=torch.bfloat16)
    x[1, : k - 256], x[2, 256:], x[:, k:] = 0, 0, torch.nan
    x, outputs = x[:, :k], x.new_empty(2, 4, 128)
    for operations, out in zip((fused, twins), outputs, strict=True):
        weight.multiply(operations(tuning), x, out, bias)
    expected = x.double() @ weight.dequantize().double().T + bias
    for of_kernels, of_twins, exact in zip(*outputs, expected, strict=True):
        assert relative_error(of_kernels, exact) < ERRORS[precision]
        assert relative_error(of_kernels, of_twins) < ERRORS[precision] / 2
    quantizers = [check for check in weight.checks(tuning, x.dtype, [use_of(128, k, True)]) if check.width == k]
    assert quantizers and not any(fault_of(fused(tuning), DEVICE, check) for check in quantizers)


@can_run(90)
@pytest.mark.parametrize("modulated", [False, True])
@pytest.mark.parametrize("width", [256, 768, 1536, 4096, 8960, 13824])
def test_the_fp8_quantizer_keeps_within_a_row_that_ends_inside_a_chunk(width, modulated):
    x, modulation = randn(3, width + 256) * 3 + 5, randn(width) / 3 if modulated else None
    x[:, width:] = torch.nan
    (codes, scale), (expected, expected_scale) = (
        operations(TUNINGS[90]).quantize_fp8(x[:, :width], modulation, 1e-6) for operations in (fused, twins)
    )
    assert torch.equal(scale, expected_scale)
    assert (codes.view(torch.uint8) != expected.view(torch.uint8)).float().mean() < 0.001  # a few roundings may tip


@needs_gpu
@pytest.mark.parametrize("precision", QUANTIZED)
def test_the_last_row_of_minimax_h3s_fc1_is_right_past_2_to_the_31_outputs(precision):
    kind, (rows, n, k) = QUANTIZED[precision], (74_900, 28_672, 5_376)
    if kind.runs_as(operations_for(DEVICE).tuning, False, "")[0] is not kind:
        pytest.skip(f"this GPU runs {precision} as another precision")
    assert (rows - 1) * n > 2**31
    weight = kind.quantize(torch.randn(n, k, device=DEVICE) / k**0.5)
    x, ends = torch.randn(rows, k, device=DEVICE, dtype=torch.bfloat16), [0, 1, -3, -2, -1]
    out = quantized_linear(x, weight, None)[ends]  # an offset that wrapped would spoil the first rows too
    for row, expected in zip(out, x[ends].float() @ weight.dequantize().T, strict=True):
        assert relative_error(row, expected) < ERRORS[precision]
    assert relative_error(out, quantized_linear(x[ends], weight, None)) < 1e-3
