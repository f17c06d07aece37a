import pytest
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor.int8_utils import _build_hadamard

from quickdit.kernels.common.hadamard import convrot, transpose_groups
from quickdit.kernels.quantize import rotate as kernel
from quickdit.kernels.quantize import twin
from quickdit.tests.support.devices import DEVICE, assert_same_codes, every_dtype, randn
from quickdit.tests.support.measures import relative_error

both = pytest.mark.parametrize("quantize", [kernel.rotate_quantize, twin.rotate_quantize], ids=["kernel", "twin"])


def decode(codes, scale):
    return convrot(transpose_groups(codes) * scale[:, None])


def test_the_rotation_is_comfy_kitchens():
    assert torch.equal(convrot(torch.eye(256)), _build_hadamard(256, device="cpu", dtype=torch.float32))


def test_rotating_leaves_its_input_alone():
    for rows in (1, 2):
        convrot(x := torch.eye(rows, 256))
        assert torch.equal(x, torch.eye(rows, 256))


@every_dtype
@pytest.mark.parametrize("modulated", [False, True])
@pytest.mark.parametrize("rows, width", [(1, 256), (37, 768), (5, 4096), (3, 12288), (2, 8960), (2, 32768)])
def test_kernel_equals_twin(rows, width, modulated, dtype):
    x = (randn(rows, width + 256, dtype=dtype) * 3 + 1)[:, :width]
    modulation = randn(width, dtype=dtype) / 3 if modulated else None
    codes, scale = kernel.rotate_quantize(x, modulation, 1e-6)
    expected_codes, expected_scale = twin.rotate_quantize(x, modulation, 1e-6)
    assert_same_codes(codes, expected_codes)
    torch.testing.assert_close(scale, expected_scale, rtol=1e-3, atol=0)


@both
def test_codes_decode_to_the_modulated_norm(quantize):
    x, modulation = randn(9, 768) * 5 + 2, randn(768) / 3
    expected = F.layer_norm(x, (768,), eps=1e-6) * (1 + modulation)
    # A step is about 3.5 deviations / 127, and rounding errs by a step / sqrt(12): 0.008.
    assert relative_error(decode(*quantize(x, modulation, 1e-6)), expected) < 0.011


@both
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e7])
def test_outliers_are_spread_at_any_magnitude(quantize, size):
    x = randn(4, 768) * size
    x[:, 7] = 100 * size
    x = x.bfloat16()
    # Unrotated, a step would be 100 / 127 of the other channels' size, and their error 0.23.
    assert relative_error(decode(*quantize(x, None, 0.0))[:, 8:], x[:, 8:]) < 0.04


@both
def test_a_row_of_zeros_stays_zero_and_a_fault_shows_in_its_scale(quantize):
    x = randn(4, 768, dtype=torch.bfloat16)
    x[0], x[1, 700], x[2, 3] = 0, torch.nan, torch.inf
    codes, scale = quantize(x, None, 0.0)
    assert not codes[0].any()
    assert scale.isfinite().tolist() == [True, False, False, True]


def test_a_width_that_is_no_whole_group_is_refused():
    with pytest.raises(ValueError, match=r"multiple of 256: got \(2, 300\)"):
        kernel.rotate_quantize(torch.zeros(2, 300, device=DEVICE), None, 0.0)


@pytest.mark.parametrize("width", [256, 768, 16384])
@pytest.mark.parametrize("module", [kernel, twin], ids=["kernel", "twin"])
def test_the_files_order_is_the_same_codes_transposed_back(module, width):
    x = randn(3, width, dtype=torch.bfloat16)
    (codes, scale), (ours, our_scale) = (module.rotate_quantize(x, None, 0.0, order) for order in (True, False))
    assert torch.equal(codes, transpose_groups(ours))
    assert torch.equal(scale, our_scale)
