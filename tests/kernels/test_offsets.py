"""Elements that lie past 2^31 and 2^32. The pages between them are never touched, and so cost no RAM."""

import mmap
import re
from functools import cache

import pytest
import torch

from quickdit.kernels.attention import workspace
from quickdit.kernels.common import cuda_launcher
from quickdit.kernels.gemm import Epilogue
from quickdit.kernels.operations import fused
from quickdit.kernels.rope import NormRope
from quickdit.tests.support.cuda_on_cpu import OnCpu
from quickdit.tests.support.devices import DEVICE, TUNINGS, every_tuning, needs_gpu, randn

COUNT, STRIDE = 5, 2**30 + 2**16  # the stride fits 32 bits; twice and four times it do not
MARGIN = 2**34  # bytes before the start, where an offset that has wrapped reads zeros instead of crashing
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
    ops.norm_rope_(x.unflatten(1, (8, 128)), NormRope(randn(128, dtype=x.dtype), randn(COUNT, 64, 2), 1e-6))
    return x.contiguous()


def attention_along(axis):
    def attention(ops, place):
        torch.manual_seed(0)
        shape = [COUNT if index == axis else 2 for index in range(3)]
        q, k, v, out = place(randn(*shape, 4, 128, dtype=torch.bfloat16), axis).unbind(3)
        ops.attend(q, None, ops.quantize_keys(k, v), out)
        return out.contiguous()

    return attention


def a_huge_workspace(ops, place):
    """Three heads of 2^24 tokens put the last one's keys and values at 2^32. Only each head's first tile is run."""
    torch.manual_seed(0)
    heads, tokens, length = 3, 64, 2**24 if place is spread else 64
    # The heads overlap, a tile apart, so that one buffer of 4 GiB holds q, k and v.
    memory = untouched(2 * 128 * (length + 3 * heads * 128)).view(torch.bfloat16)
    memory[: 3 * heads * 128 * 128] = randn(3 * heads * 128 * 128)
    q, k, v = memory.as_strided((3, length, heads, 128), (heads * 128 * 128, 128, 128 * 128, 1))
    launch = cuda_launcher.Kernel.launch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            cuda_launcher.Kernel, "launch", lambda k, on, blocks, *rest: launch(k, on, min(blocks, 15), *rest)
        )
        patch.setattr(workspace, "_buffer", untouched)
        keys = ops.quantize_keys(k, v, None, torch.arange(length, device=DEVICE)[None] < tokens)
    ops.attend(q[:tokens], None, keys, out := q.new_empty(tokens, heads, 128))
    return out


CASES = {"block": a_block, "workspace": a_huge_workspace}
CASES |= {name: attention_along(axis) for axis, name in enumerate(["tokens", "batch", "heads"])}


def far_equals_near(case, tuning):
    return torch.equal(CASES[case](fused(tuning), spread), CASES[case](fused(tuning), lambda x, _: x))


@every_tuning
@pytest.mark.parametrize("case", CASES)
def test_far_elements_give_the_bits_of_near_ones(case, tuning):
    assert far_equals_near(case, tuning)


@needs_gpu
@every_tuning
def test_the_last_of_more_than_2_to_the_32_codes_is_right(tuning):
    ops, x = fused(tuning), torch.empty(2**20 + 3, 4096, dtype=torch.bfloat16, device=DEVICE).normal_()
    weight, results = ops.rotate_quantize(x[:128], None, 0.0), []
    for rows in (x, x[-300:]):
        ops.int8_gemm(
            *ops.rotate_quantize(rows, None, 0.0), *weight, out := x.new_empty(len(rows), 128), Epilogue.STORE
        )
        results.append(out[-300:])
    assert torch.equal(*results)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="on a GPU, an offset that wraps ends the process")
@pytest.mark.parametrize(
    "case, offset",
    [
        ("block", "blockIdx.x * (stride / 4) * 4"),
        ("block", "row * stride * 8"),
        ("tokens", "token * token_stride"),
        ("tokens", "tokens.at(first + j * QUADS) * v.token_stride"),
        ("batch", "head / heads * batch_stride"),
        ("heads", "head % heads * head_stride"),
        ("workspace", "first_tile * TILE_BYTES"),
        ("workspace", "+ tile * TILE_BYTES"),
    ],
)
def test_these_tests_fail_with_a_32_bit_offset(case, offset, monkeypatch):
    """A trailing factor gives the offset in elements, as which it then wraps."""
    sign, text, factor = re.fullmatch(r"(\+ )?(.*?)(?: \* (\d))?", offset).groups()
    narrow = f"{sign or ''}int({text} * {factor or 1}) / {factor or 1}"
    load = cache(lambda kernel, _: OnCpu(kernel, lambda source: source.replace(f"{sign or ''}{text}", narrow)))
    monkeypatch.setattr(cuda_launcher, "load", load)
    assert not far_equals_near(case, TUNINGS[86])
