"""Checks that a kernel fails if it counts in 32 bits. Most ask that far elements give the bits of near ones."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pytest
import torch

from quickdit.kernels.common import cuda_launcher
from quickdit.kernels.common.four_bit import RANK, Branch, FourBitRows
from quickdit.kernels.fp8.exponents import unswizzle
from quickdit.kernels.gemm import Epilogue
from quickdit.kernels.operations import twins
from quickdit.kernels.rope import NormRope
from quickdit.tests.support.devices import DEVICE, randn
from quickdit.tests.support.huge import after, spread, untouched

FP8 = torch.float8_e4m3fn
COUNT, STRIDE = 5, 2**30 + 2**16  # the stride fits 32 bits; twice and four times it do not


def bf16(*shape):
    return randn(*shape, dtype=torch.bfloat16)


def integers(low, high, *shape, dtype=torch.uint8):
    return torch.randint(low, high, shape, dtype=dtype).to(DEVICE)


def near(x):
    return x


def a_block(ops, place, rows=COUNT):
    """x is read and written by every kernel of an INT8 block that takes a row stride."""
    x, weight = place(bf16(rows, 1024)), (integers(-127, 127, 1024, 1024, dtype=torch.int8), randn(1024) / 2000)
    ops.int8_gemm(*ops.rotate_quantize(x, None, 0.0), *weight, x, Epilogue.ADD_GATED, bf16(1024))
    ops.norm_rope_(x.unflatten(1, (8, 128)), NormRope(bf16(128), randn(rows, 64, 2), 1e-6))
    return [x]


def rotated_codes(ops, place):
    """The rows overlap, so that only their codes are huge."""
    x = place(bf16(128 + 3, 8)).flatten().unfold(0, 1024, 8)
    return [result[-4:] for result in ops.rotate_quantize(x, None, 0.0)]


def norm_rope(ops, place):
    x = place(bf16(4, 32, 128))
    ops.norm_rope_(x, NormRope(bf16(128), place(randn(4, 64, 2)), 1e-6))
    return [x[-4:]]


def attention(ops, place, shape):
    q, k, v, out = place(bf16(*shape, 4, 128)).unbind(3)
    ops.attend(q, None, ops.quantize_keys(k, v), out)
    return [out]


def a_huge_workspace(ops, place):
    """Three heads of 2^24 tokens put the last one's keys and values at 2^32. Only each head's first tile is run."""
    heads, tokens, length = 3, 64, 64 if place is near else 2**24
    # The heads overlap, a tile apart, so that one buffer of 4 GiB holds q, k and v.
    memory = untouched(128 * (length + 3 * heads * 128), torch.bfloat16)
    memory[: 3 * heads * 128 * 128] = randn(3 * heads * 128 * 128)
    q, k, v = memory.as_strided((3, length, heads, 128), (heads * 128 * 128, 128, 128 * 128, 1))
    launch = cuda_launcher.Kernel.launch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            cuda_launcher.Kernel, "launch", lambda k, on, blocks, *rest: launch(k, on, min(blocks, 15), *rest)
        )
        keys = ops.quantize_keys(k, v, None, torch.arange(length, device=DEVICE)[None] < tokens)
    ops.attend(q[:tokens], None, keys, out := q.new_empty(tokens, heads, 128))
    return [out]


def a_huge_mask(ops, place):
    """Five batch rows of 2^30 tokens. Sorting such a mask would fill the RAM, so a short one's order is spread."""
    tokens, length, launch = 64, 64 if place is near else 2**30, cuda_launcher.Kernel.launch
    k = untouched(length * COUNT * 128, torch.bfloat16).view(length, COUNT, 1, 128)
    k[:tokens] = bf16(tokens, COUNT, 1, 128)

    def first_tiles(kernel, device, blocks, k, v, norm_rope, order, *rest):
        launch(kernel, device, min(blocks, 5 * COUNT), k, v, norm_rope, spread(order, length), *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_launcher.Kernel, "launch", first_tiles)
        keys = ops.quantize_keys(k, k, None, randn(COUNT, tokens) > 0)
    return [keys.key_mean, keys.value_mean, keys.keys[:, 0], keys.values[:, 0]]


def product(gemm, a, b, place, far):
    """Of 2 rows by 128. `far` is "a", "b" or "out"."""
    a, b = [place(x) if far == "a" else x for x in a], [place(x) if far == "b" else x for x in b]
    out = untouched(len(a[0]) * len(b[0]), torch.bfloat16).view(len(a[0]), -1)
    gemm(*a, *b, out := place(out) if far == "out" else out, Epilogue.STORE)
    return [out[-2:, -128:]]


def int8_gemm(ops, place, far):
    a, b = ([integers(-127, 127, rows, 256, dtype=torch.int8), randn(rows)] for rows in (2, 128))
    return product(ops.int8_gemm, a, b, place, far)


def four_bit_gemm(ops, place, far, is_nvfp4=False):
    """Of 2 rows by 128. Each 128 rows have their swizzled scales together, so those can be placed as rows too."""
    a, b = integers(0, 256, 2, RANK + 128), [integers(0, 256, 128, RANK + 128), randn(128)]
    a_blocks, b_blocks, factors = integers(48, 64, 128, 16), integers(48, 64, 128, 16), 1 + randn(2, 2).abs()
    a, a_blocks = (place(x) if far == "a" else x for x in (a, a_blocks))
    *b, b_blocks = (place(x) if far == "b" else x for x in (*b, b_blocks))
    rows = FourBitRows.empty(len(a), 0, True, True, DEVICE)
    rows.factors[:, -2:] = factors
    rows, out = (
        replace(rows, codes=a, blocks=a_blocks.flatten() if is_nvfp4 else None),
        untouched(len(a) * len(b[0]), torch.bfloat16).view(len(a), -1),
    )
    out = place(out) if far == "out" else out
    if is_nvfp4:
        ops.nvfp4_gemm(rows, *b, b_blocks.flatten(), out, Epilogue.STORE)
    else:
        ops.int4_gemm(rows, *b, out, Epilogue.STORE)
    return [out[-2:, -128:]]


def far_factors(ops, place):
    """Their groups are placed apart, as those of a huge number of rows would be."""
    x, weight = bf16(2, 256 * COUNT), (integers(0, 256, 128, RANK + 128 * COUNT), randn(128))
    empty = FourBitRows.empty

    def with_far_factors(*sizes):
        return replace(empty(*sizes), factors=place(randn(1 + COUNT, 128))[:, :2])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FourBitRows, "empty", with_far_factors)
        rows = ops.quantize_int4(x, None, 0.0, branch_for(x))
    ops.int4_gemm(rows, *weight, out := bf16(2, 128), Epilogue.STORE)
    return [out]


def branch_for(x):
    return Branch(integers(-127, 127, RANK, x.shape[1], dtype=torch.int8), 1 + randn(1).abs())


def four_bit_codes(ops, place, name, width):
    """The rows overlap, so that only their codes are huge."""
    x = place(bf16(width // 8 + 3, 8)).flatten().unfold(0, width, 8)
    rows = getattr(ops, name)(x, None, 0.0, branch_for(x) if name == "quantize_int4" else None)
    if rows.blocks is None:
        return [rows.codes[-4:], rows.factors[:, -4:]]
    return [rows.codes[-4:, RANK:], unswizzle(rows.blocks, slice(len(x) - 4, len(x)), width // 16)]


def quantize_int4(ops, place):
    rows = ops.quantize_int4(x := place(bf16(2, 256)), None, 0.0, branch_for(x))
    return [rows.codes, rows.factors]


def mxfp8_gemm(ops, place, far):
    """Each 128 rows have their swizzled exponents together, so those can be placed as rows too."""
    a, b = ([randn(rows, 256, dtype=FP8), integers(120, 130, 128, 8)] for rows in (2, 128))
    return product(ops.block_scaled_gemm, a, b, place, far)


def quantize_fp8(ops, place):
    return ops.quantize_fp8(place(bf16(COUNT, 256)), None, 0.0)


def quantize_mxfp8(ops, place):
    results = untouched(COUNT * 256, FP8).view(COUNT, 256), untouched(128 * 8, torch.uint8)
    ops.quantize_mxfp8(place(bf16(COUNT, 256)), None, 0.0, *results)
    return results


def fold_exponents(ops, place):
    folded = ops.fold_exponents(place(randn(4, 4096, dtype=FP8)), place(integers(124, 130, 4, 128)))
    return [result[-4:] for result in folded]


def expand_int4(ops, place):
    packed, steps = place(integers(0, 256, 128, 128)), place(integers(48, 64, 128, 16))
    return [ops.expand_int4(packed, steps, 20 * randn(1, 16))[-128:]]


def expand_low_rank(ops, place):
    codes, gain = place(integers(0, 256, 128, RANK + 512)), place(randn(128) / 1000)
    return [ops.expand_low_rank(codes, gain, branch_for(bf16(1, 1024)))[-128:]]


def attention_is_its_twin(ops):
    """Hopper's operands and the sample of keys take 64 bits at any size, so near ones would be as wrong as far."""
    q, k, v = bf16(3, 64, 2, 128)
    results = []
    for each in (ops, twins(ops.tuning)):
        each.attend(q, None, keys := each.quantize_keys(k, v), out := torch.empty_like(q))
        results.append((keys.key_mean, out.float()))
    return all((x - expected).norm() < 0.05 * expected.norm() for x, expected in zip(*results, strict=True))


class Case(NamedTuple):
    check: Callable[..., bool]  # of the operations
    generation: int | None = None  # whose tuning it needs, if not every one will do
    fits_a_gpu: bool = True  # in 30 GB


def far_is_near(run, place, generation=None, fits_a_gpu=True, **options):
    def bits(ops, place):
        torch.manual_seed(0)
        return torch.cat([x.contiguous().view(torch.uint8).flatten() for x in run(ops, place, **options)])

    return Case(lambda ops: torch.equal(bits(ops, near), bits(ops, place)), generation, fits_a_gpu)


def apart(stride, axis=0):
    return partial(spread, stride=stride, axis=axis)


def past(rows):
    return partial(after, rows=rows)


CASES = {
    "block": far_is_near(a_block, apart(STRIDE)),
    "block, a stride of 2^32": far_is_near(a_block, apart(2**32 + 2**16), rows=2),
    "rotated codes": far_is_near(rotated_codes, past(2**24)),  # 2^32 words
    "norm_rope": far_is_near(norm_rope, past(2**28), fits_a_gpu=False),  # 2^33 heads, and 2^32 eights of angles
    "attention's tokens": far_is_near(attention, apart(STRIDE, 0), shape=(COUNT, 2, 2)),
    "attention's batch": far_is_near(attention, apart(STRIDE, 1), shape=(2, COUNT, 2)),
    "attention's heads": far_is_near(attention, apart(STRIDE, 2), shape=(2, 2, COUNT)),
    "attention's twin": Case(attention_is_its_twin),
    "workspace": far_is_near(a_huge_workspace, None),  # this and the next place their own tensors
    "mask": far_is_near(a_huge_mask, None, 86, fits_a_gpu=False),
    "quantize_fp8": far_is_near(quantize_fp8, apart(STRIDE), 90),
    "quantize_int4": far_is_near(quantize_int4, apart(2**32 + 2**16), 86),
    "int4 codes": far_is_near(
        four_bit_codes, past(2**26), 86, fits_a_gpu=False, name="quantize_int4", width=256
    ),  # 2^32 words
    "int4 factors": far_is_near(far_factors, apart(STRIDE), 86),
    "nvfp4 codes": far_is_near(
        four_bit_codes, past(2**26), 120, fits_a_gpu=False, name="quantize_nvfp4", width=1024
    ),  # 2^32 scales
    "quantize_mxfp8": far_is_near(quantize_mxfp8, apart(STRIDE), 120),
    "fold_exponents": far_is_near(fold_exponents, past(2**20), 90),  # 2^32 codes
    "expand_int4": far_is_near(expand_int4, past(2**25), 86),  # 2^31 words
    "expand_low_rank": far_is_near(expand_low_rank, past(2**21), 86),  # 2^31 codes
    "int8 a": far_is_near(int8_gemm, past(2**24), far="a"),  # 2^32 bytes, as for the others' a and b
    "int8 b": far_is_near(int8_gemm, past(2**24), far="b"),
    "int8 out": far_is_near(int8_gemm, apart(2**35 + 2**16), 86, fits_a_gpu=False, far="out"),  # 2^32 eights
    "int4 a": far_is_near(four_bit_gemm, past(2**24), 86, far="a"),
    "int4 b": far_is_near(four_bit_gemm, past(2**24), 86, far="b"),
    "int4 out": far_is_near(four_bit_gemm, apart(2**35 + 2**16), 86, fits_a_gpu=False, far="out"),
    "nvfp4 scales": far_is_near(four_bit_gemm, past(2**28), 120, fits_a_gpu=False, far="b", is_nvfp4=True),
    "mxfp8 a": far_is_near(mxfp8_gemm, past(2**24), 120, far="a"),
    "mxfp8 b": far_is_near(mxfp8_gemm, past(2**24), 120, far="b"),
    "mxfp8 a's exponents": far_is_near(mxfp8_gemm, past(2**29), 120, fits_a_gpu=False, far="a"),
    "mxfp8 b's exponents": far_is_near(mxfp8_gemm, past(2**29), 120, fits_a_gpu=False, far="b"),
}
