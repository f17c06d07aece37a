"""Where kernel tests run: on the GPU if there is one, else in `cuda_on_cpu` and under Triton's interpreter."""

import pytest
import torch

from quickdit.engine.formats import PRECISIONS
from quickdit.kernels import gpu
from quickdit.kernels.gemm import Epilogue
from quickdit.kernels.operations import DECLARED

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
TUNINGS = gpu.TUNINGS
_TUNINGS = {"rtx": TUNINGS[86], "hopper": TUNINGS[90]}
if DEVICE.type == "cuda" and gpu.generation_of(DEVICE) != 90:  # only Hopper can run them all
    _TUNINGS = {"native": gpu.tuning_for(gpu.generation_of(DEVICE))}

every_tuning = pytest.mark.parametrize("tuning", _TUNINGS.values(), ids=_TUNINGS)
every_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
every_epilogue = pytest.mark.parametrize("epilogue", Epilogue, ids=[epilogue.name for epilogue in Epilogue])
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
needs_hopper = pytest.mark.skipif(DEVICE.type != "cuda" or gpu.generation_of(DEVICE) != 90, reason="needs an H100")


def randn(*shape, dtype=torch.float32):
    """The same numbers on every device."""
    return torch.randn(shape).to(DEVICE, dtype)


def assert_same_codes(codes, expected, share=0.02):
    """Another order of summing may tip a few roundings, by one step."""
    difference = (codes.int() - expected.int()).abs()
    assert difference.max() <= 1
    assert difference.float().mean() <= share


def can_run(generation):
    """Only Hopper and the CPU can stand in for every GPU."""
    runs = DEVICE.type == "cpu" or gpu.generation_of(DEVICE) in (90, generation)
    return pytest.mark.skipif(not runs, reason="needs another GPU")


def _path(precision, generation):
    """Triton's interpreter is slow, so without a GPU its kernels wait for --slow."""
    is_slow = DEVICE.type == "cpu" and any(
        isinstance(DECLARED[name].kernel_for(TUNINGS[generation]), str)
        for name in PRECISIONS[precision].kernels(TUNINGS[generation])
    )
    return pytest.param(precision, TUNINGS[generation], marks=[can_run(generation), *[pytest.mark.slow] * is_slow])


_GENERATIONS = {"int8": [89], "mxfp8": [90, 120], "int4": [86, 90], "int4-a4": [86, 90], "nvfp4": [120]}
_PATHS = {f"{precision} sm_{n}": _path(precision, n) for precision, listed in _GENERATIONS.items() for n in listed}
PATHS = {name: path.values for name, path in _PATHS.items()}
every_path = pytest.mark.parametrize("precision, tuning", _PATHS.values(), ids=_PATHS)
