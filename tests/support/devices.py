"""Where kernel tests run: on the GPU if there is one, else under Triton's interpreter."""

import pytest
import torch

from quickdit.kernels import gpu

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
_TUNINGS = {"ampere": gpu.AMPERE, "ada": gpu.ADA, "hopper": gpu.HOPPER}
if DEVICE.type == "cuda" and gpu.generation_of(DEVICE) != 90:  # only Hopper can run them all
    _TUNINGS = {"native": gpu.tuning_for(gpu.generation_of(DEVICE))}

every_tuning = pytest.mark.parametrize("tuning", _TUNINGS.values(), ids=_TUNINGS)
every_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


def randn(*shape, dtype=torch.float32):
    """The same numbers on every device."""
    return torch.randn(shape).to(DEVICE, dtype)


def assert_same_codes(codes, expected, share=0.02):
    """Another order of summing may tip a few roundings, by one step."""
    difference = (codes.int() - expected.int()).abs()
    assert difference.max() <= 1
    assert difference.float().mean() <= share
