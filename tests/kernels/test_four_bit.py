"""The kernels with 4-bit activations. NVFP4's instruction is emulated on every GPU but an RTX 50."""

import comfy_kitchen as ck
import pytest
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor

from quickdit.engine.formats import QUANTIZED
from quickdit.engine.formats.precision import Rows
from quickdit.kernels.common.four_bit import RANK, Branch, FourBitRows
from quickdit.kernels.gemm import Epilogue
from quickdit.kernels.gemm.twin import values_of
from quickdit.kernels.gpu import TUNINGS
from quickdit.kernels.operations import fused, twins
from quickdit.tests.support.devices import DEVICE, every_dtype, randn
from quickdit.tests.support.measures import relative_error

GENERATIONS = {"int4-a4": 86, "nvfp4": 120}
both_precisions = pytest.mark.parametrize("precision", GENERATIONS)
kernels_and_twins = pytest.mark.parametrize("ops", [fused, twins])


def quantizer(ops, precision):
    ops = ops(TUNINGS[GENERATIONS[precision]])
    return ops.quantize_nvfp4 if precision == "nvfp4" else ops.quantize_int4


def by_kitchen(x):
    """Its values, codes, block scales and scale. On the CPU, since its kernels need an RTX 50."""
    made = QuantizedTensor.from_float(x, "TensorCoreNVFP4Layout")
    blocks = made._params.block_scale.view(torch.uint8).flatten()
    return made.dequantize(), F.pad(made._qdata[: len(x)], (RANK, 0)), blocks, made._params.scale


def product(ops, weight, x):
    ops, out = ops(TUNINGS[GENERATIONS[weight.NAME]]), x.new_empty(len(x), len(weight.codes))
    weight.arrange(ops, Epilogue.STORE).apply(ops, Rows(x), out)
    return out


@both_precisions
@every_dtype
@pytest.mark.parametrize("width", [256, 5376, 12288])
def test_activations_equal_their_twins(precision, width, dtype):
    x, modulation = randn(5, width, dtype=dtype) * randn(width, dtype=dtype) ** 3, randn(width, dtype=dtype) / 3
    x[3], x[4, 7] = 0, torch.nan
    branch = Branch(randn(RANK, width).mul(30).clamp(-127, 127).to(torch.int8), randn(1).abs())
    found, expected = (values_of(quantizer(ops, precision)(x, modulation, 1e-6, branch)) for ops in (fused, twins))
    for values, twins_values in zip(found, expected, strict=True):
        assert relative_error(values[:3], twins_values[:3]) < 0.02  # another order of summing tips a few roundings
        assert not values[3].any() and values[4].isnan().all()


@kernels_and_twins
def test_comfy_kitchen_decodes_our_activations_and_they_err_less_than_its_own(ops):
    x = torch.randn(130, 768) * torch.randn(768).exp()
    rows = quantizer(ops, "nvfp4")(x.to(DEVICE), None, 0.0, None).map(torch.Tensor.cpu)
    blocks, packed = rows.blocks.view(torch.float8_e4m3fn).view(256, -1), rows.codes[:, RANK:].contiguous()
    decoded = ck.dequantize_nvfp4(packed, torch.ones(()), blocks, torch.float32) * rows.factors[1:].T
    torch.testing.assert_close(values_of(rows)[1], decoded)
    assert relative_error(decoded, x) < relative_error(by_kitchen(x)[0], x)


@kernels_and_twins
@pytest.mark.parametrize("m, n, k", [(1, 128, 256), (144, 384, 768), *[(2192, 4096, 12288)] * (DEVICE.type == "cuda")])
def test_the_nvfp4_product_is_that_of_comfy_kitchens_values(ops, m, n, k):
    """It quantizes both operands, so nothing of ours but the GEMM takes part."""
    (a, a_codes, a_blocks, a_scale), (b, b_codes, b_blocks, b_scale) = (
        (part.to(DEVICE) for part in by_kitchen(torch.randn(rows, k) * torch.randn(rows, 1) * torch.randn(k)))
        for rows in (m, n)
    )
    factors = FourBitRows.empty(m, k, True, False, DEVICE).factors
    factors[0], factors[1] = 0, a_scale
    rows, out = FourBitRows(a_codes, factors, a_blocks, False), randn(m, n)
    ops(TUNINGS[120]).nvfp4_gemm(rows, b_codes, b_scale.repeat(n), b_blocks, out, Epilogue.STORE)
    assert relative_error(out, (a.double() @ b.double().T).float()) < 1e-4


@both_precisions
def test_a_rows_result_does_not_depend_on_the_other_rows(precision):
    x, weight = randn(135, 512) * 10 ** randn(135, 1), QUANTIZED[precision].quantize(randn(128, 512))
    assert torch.equal(product(fused, weight, x)[[3, 133]], product(fused, weight, x[[3, 133]]))


@both_precisions
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_the_largest_sums_stay_exact(precision, size):
    """The rows are the weight's own, in one direction, and end in groups of nearly nothing, under the least step."""
    direction = randn(width := 12288)
    direction[-2048:] *= 1e-6
    weight = QUANTIZED[precision].quantize(randn(128, 1) * direction + randn(128, width) / 3)
    x = weight.dequantize()[:3] * size
    x[:, -2048:] *= 1e-5
    assert relative_error(product(fused, weight, x) / size, product(twins, weight, x) / size) < 0.002
