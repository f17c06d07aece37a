"""Elements that lie past 2^31 and 2^32. The pages between them are never touched, and so cost no RAM."""

import mmap

import pytest
import torch
import triton.language as tl
from triton.runtime.jit import KernelInterface

from quickdit.kernels.attention import addressing, prepare, workspace
from quickdit.kernels.attention import kernel as attention_kernel
from quickdit.kernels.gemm import Epilogue
from quickdit.kernels.gemm import kernel as gemm_kernel
from quickdit.kernels.operations import fused
from quickdit.kernels.quantize import kernel as quantize_kernel
from quickdit.kernels.rope import kernel as rope_kernel
from quickdit.tests.support.devices import DEVICE, every_tuning, randn

COUNT, STRIDE = 5, 2**30 + 2**16  # the stride fits 32 bits; twice and four times it do not
MARGIN = 2**32  # bytes before the start, where an offset that has wrapped reads zeros instead of crashing
MAP_NORESERVE = 0x4000

pytestmark = pytest.mark.skipif(
    DEVICE.type == "cuda" and torch.cuda.get_device_properties(DEVICE).total_memory < 36e9,
    reason="on a GPU the pages are real, and take 31 GB",
)


def untouched(nbytes, device=DEVICE):
    if device.type == "cuda":
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    pages = mmap.mmap(-1, MARGIN + nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=torch.uint8, offset=MARGIN)


def spread(x, axis):
    """A copy whose entries along `axis` are STRIDE apart."""
    strides = list(torch.empty_like(x.narrow(axis, 0, 1), memory_format=torch.contiguous_format).stride())
    strides[axis] = STRIDE
    return untouched(2 * (COUNT - 1) * STRIDE + x.nbytes).view(x.dtype).as_strided(x.shape, strides).copy_(x)


def a_block(ops, place):
    """x is read and written by every kernel that takes a row stride."""
    torch.manual_seed(0)
    x = place(randn(COUNT, 1024, dtype=torch.bfloat16), 0)
    weight = torch.randint(-127, 127, (1024, 1024), dtype=torch.int8).to(DEVICE), randn(1024) / 2000
    ops.int8_gemm(*ops.rotate_quantize(x, None, 0.0), *weight, x, Epilogue.ADD_GATED, randn(1024, dtype=x.dtype))
    q, k, _, _ = x.unflatten(1, (4, 2, 128)).unbind(1)
    ops.norm_rope_(q, k, randn(128, dtype=x.dtype), randn(128, dtype=x.dtype), randn(COUNT, 64, 2), 1e-6)
    return x.contiguous()


def attention_along(axis):
    def attention(ops, place):
        torch.manual_seed(0)
        shape = [COUNT if index == axis else 2 for index in range(3)]
        q, k, v, out = place(randn(*shape, 4, 128, dtype=torch.bfloat16), axis).unbind(3)
        run = ops.quantize_keys(k, v)
        ops.attend(ops.quantize_queries(q, None, run), None, run, out)
        return out.contiguous()

    return attention


def a_huge_workspace(ops, place):
    """Three heads of 2^24 tokens put the last one's q, k and v at 2^32. Only each head's first tile is run."""
    torch.manual_seed(0)
    heads, tokens, length = 3, 64, 2**24 if place is spread else 64
    # The heads overlap, a tile apart, so that one buffer of 4 GiB holds q, k, v and the output.
    memory = untouched(2 * 128 * (length + 4 * heads * 128)).view(torch.bfloat16)
    memory[: 4 * heads * 128 * 128] = randn(4 * heads * 128 * 128)
    q, k, v, out = memory.as_strided((4, length, heads, 128), (heads * 128 * 128, 128, 128 * 128, 1))
    launch = KernelInterface.__getitem__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: launch(kernel, (1, heads)[-len(grid) :]))
        patch.setattr(workspace, "_buffer", untouched)
        run = ops.quantize_keys(k, v, torch.arange(length, device=DEVICE)[None] < tokens)
        ops.attend(ops.quantize_queries(q, None, run), None, run, out)
    return out[:tokens].contiguous()


CASES = {"block": a_block, "workspace": a_huge_workspace}
CASES |= {name: attention_along(axis) for axis, name in enumerate(["tokens", "batch", "heads"])}


def far_equals_near(case, tuning):
    return torch.equal(CASES[case](fused(tuning), spread), CASES[case](fused(tuning), lambda x, _: x))


@every_tuning
@pytest.mark.parametrize("case", CASES)
def test_far_elements_give_the_bits_of_near_ones(case, tuning):
    assert far_equals_near(case, tuning)


class NarrowLanguage:
    def __getattr__(self, name):
        return tl.int32 if name == "int64" else getattr(tl, name)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="on a GPU, an offset that wraps ends the process")
@every_tuning
@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_these_tests_fail_with_32_bit_offsets(case, tuning, monkeypatch):
    for module in (addressing, attention_kernel, prepare, gemm_kernel, quantize_kernel, rope_kernel):
        monkeypatch.setattr(module, "tl", NarrowLanguage())
        monkeypatch.setattr(module, "the_language_that_the_interpreter_looks_for", tl, raising=False)
    assert not far_equals_near(case, tuning)
