import pytest
import torch
import torch.nn.functional as F

from quickdit.kernels.gemm import Epilogue, hopper, twin, warp
from quickdit.kernels.operations import fused
from quickdit.tests.support.devices import DEVICE, every_dtype, every_epilogue, every_tuning, needs_hopper, randn
from quickdit.tests.support.measures import relative_error

WITH_VECTOR = (Epilogue.ADD_GATED, Epilogue.BIASED)
both_kernels = pytest.mark.parametrize("gemm", [hopper.int8_gemm, warp.row_scaled_gemm], ids=["hopper", "warp"])


def operands(m, n, k):
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8).to(DEVICE) for shape in ((m, k), (n, k)))
    return a, randn(m).abs() / 100, b, randn(n).abs() / (50 * k**0.5)


@every_epilogue
def test_twin_equals_arithmetic(epilogue):
    a, a_scale, b, b_scale = operands(7, 2304, 256)
    y = (a.double() * a_scale[:, None]) @ (b.double() * b_scale[:, None]).T
    gate = randn(2304) if epilogue in WITH_VECTOR else None
    out = randn(7, 1152 if epilogue is Epilogue.SWIGLU else 2304)
    if epilogue is Epilogue.SWIGLU:
        is_gate = torch.arange(2304) % 128 < 64
        y = F.silu(y[:, is_gate]) * y[:, ~is_gate]
    elif epilogue is Epilogue.ADD_GATED:
        y = out + gate * y
    elif epilogue is Epilogue.BIASED:
        y += gate
    twin.row_scaled_gemm(a, a_scale, b, b_scale, out, epilogue, gate)
    assert relative_error(out, y) < 1e-6


@every_tuning
@every_epilogue
@every_dtype
def test_kernel_equals_twin_and_writes_nothing_else(tuning, epilogue, dtype):
    for m, n, k in [(1, 256, 256), (131, 768, 512), (257, 384, 256), (2177, 512, 256)]:
        inputs, width = operands(m, n, k), n // 2 if epilogue is Epilogue.SWIGLU else n
        gate = randn(n, dtype=dtype) if epilogue in WITH_VECTOR else None
        out = randn(m + 2, width + 32, dtype=dtype)
        expected = out.clone()
        fused(tuning).int8_gemm(*inputs, out[1:-1, 16:-16], epilogue, gate)
        twin.row_scaled_gemm(*inputs, expected[1:-1, 16:-16], epilogue, gate)
        torch.testing.assert_close(
            out, expected, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-5 if gate is None else 0.02
        )
        assert relative_error(out, expected) < 1e-4


@needs_hopper
@every_epilogue
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_hoppers_kernel_equals_the_warp_level_one_over_many_tiles_a_block(epilogue, dtype):
    shapes = torch.stack([torch.randint(1, 9000, (6,)), *(128 * torch.randint(1, n, (6,)) for n in (70, 12))], 1)
    for m, n, k in [(8321, 4224, 128), (4096, 4096, 12288), *shapes.tolist()]:
        inputs, gate = operands(m, n, k), randn(n + 1, dtype=dtype)[1:] if epilogue in WITH_VECTOR else None
        out = randn(m, n // 2 if epilogue is Epilogue.SWIGLU else n, dtype=dtype)
        expected = out.clone()
        hopper.int8_gemm(*inputs, out, epilogue, gate)
        warp.row_scaled_gemm(*inputs, expected, epilogue, gate)
        torch.testing.assert_close(out, expected, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-5)


@pytest.mark.parametrize("epilogue", [Epilogue.STORE, *WITH_VECTOR], ids=lambda epilogue: epilogue.name)
def test_the_warp_level_kernel_takes_ragged_sizes(epilogue):
    for m, n, k in torch.randint(1, 300, (8, 3)).tolist():
        n, k = 8 * (n % 70 + 1), 128 * (k % 5 + 1)
        inputs, gate = operands(m, n, k), randn(n + 1)[1:].half() if epilogue in WITH_VECTOR else None
        expected = (out := randn(m + 1, n + 8).half()).clone()
        warp.row_scaled_gemm(*inputs, out[:m, :n], epilogue, gate)
        twin.row_scaled_gemm(*inputs, expected[:m, :n], epilogue, gate)
        torch.testing.assert_close(out, expected, rtol=2e-3, atol=2e-3)


@both_kernels
def test_no_kernel_is_given_a_pointer_that_it_would_misread(gemm):
    (a, a_scale, b, b_scale), out = operands(4, 256, 256), randn(4, 256)
    for scale in (b_scale.half(), b_scale.to("meta"), b_scale[:8]):
        with pytest.raises(ValueError, match="scales must be float32"):
            gemm(a, a_scale, b, scale, out, Epilogue.STORE)
    for vector in (None, b_scale.to("meta"), b_scale[:8]):
        with pytest.raises(ValueError, match="BIASED needs a vector"):
            gemm(a, a_scale, b, b_scale, out, Epilogue.BIASED, vector)
    with pytest.raises(ValueError, match="multiple of 16 bytes"):
        gemm(a, a_scale, b, b_scale, randn(4, 257)[:, 1:], Epilogue.STORE)


def test_rows_that_the_warp_level_kernel_would_misplace_are_refused():
    with pytest.raises(ValueError, match="multiple of 8 values apart, not 12"):
        warp.row_scaled_gemm(*operands(4, 8, 256), randn(4, 12)[:, :8], Epilogue.STORE)


@both_kernels
def test_mismatched_shapes_are_refused(gemm):
    with pytest.raises(ValueError, match=r"\(4, 256\) by \(256, 256\) transposed into \(4, 128\)"):
        gemm(*operands(4, 256, 256), randn(4, 128), Epilogue.STORE)
