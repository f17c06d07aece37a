"""comfy-kitchen says what the bytes are, and what they stand for."""

import random
import re
from dataclasses import replace

import comfy_kitchen as ck
import pytest
import torch
import torch.nn.functional as F

from quickdit.kernels import MXFP8Tensor, ensure_mxfp8_scale_dtype, gpu, mxfp8_gemm, mxfp8_tensor, validate_mxfp8_tensor
from quickdit.kernels.fp8.exponents import exponents_of
from quickdit.kernels.operations import fused, twins
from quickdit.tests.support.devices import DEVICE, can_run, needs_gpu, randn
from quickdit.tests.support.measures import relative_error

PATHS = [pytest.param(twins(gpu.CPU), id="twin")]
PATHS += [
    pytest.param(
        fused(gpu.TUNINGS[n]),
        id=f"sm_{n}",
        marks=[can_run(n), *[pytest.mark.slow] * (DEVICE.type == "cpu" and n != 120)],  # the interpreter is slow
    )
    for n in (86, 89, 90, 120)
]


@pytest.fixture(params=PATHS)
def on_each_path(request, monkeypatch):
    monkeypatch.setattr(mxfp8_tensor, "operations_for", lambda device: request.param)


def varied(rows, columns, dtype=torch.bfloat16, spread=3):
    """Blocks of many magnitudes, and one of zeros."""
    x = randn(rows, columns) * (randn(rows, -(-columns // 32)) * spread).exp2().repeat_interleave(32, 1)[:, :columns]
    x[-1, -32:] *= 0
    return x.clamp(-6e4, 6e4).to(dtype)


def kitchens(x):
    data, scale = ck.quantize_mxfp8(x.cpu(), pad_32x=True)
    return data, scale, ck.dequantize_mxfp8(data, scale, torch.float32)[: x.shape[0], : x.shape[1]].double()


def assert_kitchens_bytes(ours, x):
    data, scale, _ = kitchens(x)
    assert torch.equal(ours.data.cpu().view(torch.uint8), data.view(torch.uint8)[: x.shape[0], : x.shape[1]])
    assert torch.equal(ours.scale_2d().cpu().view(torch.uint8), scale.view(torch.uint8))


@pytest.mark.usefixtures("on_each_path")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_bytes_are_comfy_kitchens_at_ragged_sizes(dtype):
    sizes = random.Random(str(dtype))
    for shape in [(1, 32), (129, 160), (sizes.randint(2, 99), sizes.randint(33, 1500))]:
        x = varied(*shape, dtype)
        ours = MXFP8Tensor.from_bf16(x)
        assert (ours.shape, ours.size(1), ours.dtype, ours.device, ours.scale.ndim) == (
            shape,
            shape[1],
            dtype,
            DEVICE,
            1,
        )
        assert_kitchens_bytes(ours, x)


@pytest.mark.usefixtures("on_each_path")
def test_every_bf16_under_one_scale_rounds_as_in_comfy_kitchen():
    values = torch.arange(0x3800, 0x43E1, dtype=torch.int16).view(torch.bfloat16)  # from 2^-15 to 448
    values = F.pad(torch.cat([values, -values]), (0, -2 * len(values) % 31)).view(-1, 31)
    x = F.pad(F.pad(values, (0, 1), value=448), (0, 0, 0, -len(values) % 32)).view(-1, 1024).to(DEVICE)
    assert_kitchens_bytes(MXFP8Tensor.from_bf16(x), x)


def test_an_exponent_is_the_smallest_that_holds_the_peak():
    peaks = torch.tensor([0, 1e-40, 448, 448.00004, 224, 1, 3e38, torch.inf, torch.nan])
    assert exponents_of(peaks).tolist() == [0, 0, 127, 128, 126, 119, 247, 255, 255]


@pytest.mark.usefixtures("on_each_path")
@pytest.mark.filterwarnings("ignore:.*no FP8 tensor cores")
def test_the_product_is_that_of_comfy_kitchens_values():
    for (m, n, k), dtype in zip([(1, 1, 32), (130, 77, 300), (40, 256, 512)], mxfp8_tensor.DTYPES, strict=True):
        a, b = varied(m, k, dtype, spread=1) + 1, varied(n, k, dtype, spread=1) + 1
        found = mxfp8_gemm(MXFP8Tensor.from_bf16(a), MXFP8Tensor.from_bf16(b, backend="flashinfer"))
        assert (found.shape, found.dtype) == ((m, n), dtype)
        assert relative_error(found.cpu(), kitchens(a)[2] @ kitchens(b)[2].T) < 0.004


@needs_gpu
@pytest.mark.parametrize("mean", [0, 3])
def test_long_sums_do_not_drift(mean):
    a, b = (randn(256, 16384, dtype=torch.bfloat16) + mean for _ in "ab")
    found = mxfp8_gemm(MXFP8Tensor.from_bf16(a), MXFP8Tensor.from_bf16(b), out_dtype=torch.float32)
    print(error := relative_error(found.cpu(), kitchens(a)[2] @ kitchens(b)[2].T))
    assert error < 0.008


@pytest.mark.usefixtures("on_each_path")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_shows_in_its_row_alone(value):
    a, b = randn(3, 64), MXFP8Tensor.from_bf16(randn(5, 64))
    a[1, 40] = value
    assert mxfp8_gemm(MXFP8Tensor.from_bf16(a), b).isfinite().any(1).tolist() == [True, False, True]


@pytest.mark.usefixtures("on_each_path")
def test_a_column_of_a_transposed_tensor_is_quantized():
    x = randn(1, 5).T
    assert_kitchens_bytes(MXFP8Tensor.from_bf16(x), x)


@pytest.mark.parametrize("refill", [MXFP8Tensor.quantize_, MXFP8Tensor.copy_])
def test_refilling_keeps_the_addresses_and_takes_only_the_same_shape(refill):
    tensor, x = MXFP8Tensor.from_bf16(varied(5, 64)), varied(64, 5, torch.float32).T
    addresses = tensor.data.data_ptr(), tensor.scale.data_ptr()
    assert refill(tensor, x) is tensor
    assert (tensor.data.data_ptr(), tensor.scale.data_ptr()) == addresses
    with pytest.raises(ValueError, match=re.escape("shape, [5, 64], not [1, 64]")):
        refill(tensor, x[:1])
    assert_kitchens_bytes(tensor, x)


@needs_gpu
def test_a_captured_graph_sees_a_refill():
    x, b = varied(40, 256), MXFP8Tensor.from_bf16(varied(256, 256))
    a, graph = MXFP8Tensor.from_bf16(x), torch.cuda.CUDAGraph()
    before = mxfp8_gemm(a, b)
    with torch.cuda.graph(graph):
        out = mxfp8_gemm(a, b)
    a.copy_(-2 * x)
    graph.replay()
    assert torch.equal(out, -2 * before)


def test_scales_as_bytes_are_viewed_and_empty_operands_multiply():
    scale = torch.tensor([127, 130], dtype=torch.uint8)
    assert ensure_mxfp8_scale_dtype(scale).float().tolist() == [1, 8]
    assert ensure_mxfp8_scale_dtype(ensure_mxfp8_scale_dtype(scale)).data_ptr() == scale.data_ptr()
    with pytest.raises(TypeError, match="float32"):
        ensure_mxfp8_scale_dtype(scale.float())
    assert mxfp8_gemm(*(MXFP8Tensor.from_bf16(randn(rows, 32)) for rows in (0, 4))).shape == (0, 4)


def test_what_is_wrong_with_a_tensor_is_named():
    x = torch.ones(4, 64)
    good = MXFP8Tensor.from_bf16(x)
    for change, message in [
        ({"data": good.data[0]}, "w's data must be 2D"),
        ({"data": x}, "w's data must have the dtype"),
        ({"backend": "cuda"}, "backend must be triton or flashinfer, not 'cuda'"),
        ({"backend": "flashinfer"}, "scale must have the dtype torch.uint8"),
        ({"scale": good.scale.to("meta")}, "scale is on the device meta"),
        ({"scale": good.scale[:8]}, "of size 512"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            validate_mxfp8_tensor(replace(good, **change), tensor_name="w")
    for call, message in [
        (lambda: validate_mxfp8_tensor(good, expected_backend="flashinfer"), "must be flashinfer, not 'triton'"),
        (lambda: MXFP8Tensor.from_bf16(x, 16), "group_size is 32, not 16"),
        (lambda: MXFP8Tensor.from_bf16(x, backend="other"), "not 'other'"),
        (lambda: MXFP8Tensor.from_bf16(x[0]), "must be 2D"),
        (lambda: MXFP8Tensor.from_bf16(x.double()), "not torch.float64"),
        (lambda: mxfp8_gemm(good, x), "b must be an MXFP8Tensor, not Tensor"),
        (lambda: mxfp8_gemm(good, MXFP8Tensor.from_bf16(x[:, :32])), "must have one K"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
