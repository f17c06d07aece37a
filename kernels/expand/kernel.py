import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import triton_launcher
from ..common.hadamard import GROUP
from ..common.nibbles import CODEBOOK_GROUP, CODEBOOK_ROWS, INT4_GROUP
from ..common.triton_primitives import rounded

THREADS, ITERATIONS = tl.constexpr(128), tl.constexpr(4)
TILE = tl.constexpr(INT4_GROUP)  # rows, columns and rank at a time


@triton.jit
def _fp8_of_byte(byte: tl.tensor) -> tl.tensor:
    """By way of fp16, since RTX 30 has no FP8."""
    bits = byte.to(tl.uint16)
    return ((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def _four_codes(nibbles: tl.tensor, step: tl.tensor, codebook_ptr: tl.tensor) -> tl.tensor:
    """The lowest four nibbles as the bytes of an int32."""
    word = tl.zeros_like(nibbles)
    for i in tl.static_range(4):
        level = tl.load(codebook_ptr + (nibbles >> 4 * i & 15))
        word |= (rounded(tl.clamp(level * step, -127.0, 127.0)) & 255) << 8 * i
    return word


@triton.jit
def expand_int4_kernel(
    packed_ptr: tl.tensor, steps_ptr: tl.tensor, codebooks_ptr: tl.tensor, out_ptr: tl.tensor, sharing: tl.tensor
) -> None:
    """A thread takes a group of 16 as whole words, so nothing passes between threads. `sharing` groups have one
    codebook."""
    first = tl.program_id(0).to(tl.int64) * (THREADS * ITERATIONS)
    codebooks_ptr += first // sharing * 16
    loaded = ()  # type: tuple
    for iteration in tl.static_range(ITERATIONS):
        group = first + iteration * THREADS + tl.arange(0, THREADS)
        loaded += ((group, tl.load(packed_ptr + group), _fp8_of_byte(tl.load(steps_ptr + group))),)
    for iteration in tl.static_range(ITERATIONS):
        group, nibbles, step = loaded[iteration]
        words = ()  # type: tuple
        for i in tl.static_range(4):
            words += (_four_codes((nibbles >> 16 * i).to(tl.int32), step, codebooks_ptr),)
        joined = tl.reshape(tl.join(tl.join(words[0], words[2]), tl.join(words[1], words[3])), (THREADS, 4))
        tl.store(out_ptr + group[:, None] * 4 + tl.arange(0, 4)[None, :], joined)


@triton.jit
def expand_low_rank_kernel(
    packed_ptr: tl.tensor,
    multiples_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    up_ptr: tl.tensor,
    down_ptr: tl.tensor,
    int8_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    K: tl.tensor,
    rank: tl.tensor,
) -> None:
    group, within = tl.program_id(0), tl.arange(0, TILE)
    row = (tl.program_id(1).to(tl.int64) * TILE + within)[:, None]
    pairs = tl.load(packed_ptr + row * (K // 2) + group * (TILE // 2) + tl.arange(0, TILE // 2)[None, :]).to(tl.int32)
    codes = tl.interleave(pairs << 28 >> 28, pairs << 24 >> 28)
    weight = (codes * tl.load(multiples_ptr + row * (K // TILE) + group)).to(tl.float32) * tl.load(scale_ptr + row)
    column = (group * TILE + within)[None, :]
    for first in range(0, rank, TILE):
        up = tl.load(up_ptr + row * rank + first + within[None, :])
        weight = tl.dot(up, tl.load(down_ptr + (first + within)[:, None] * K + column), weight)
    weight = tl.clamp(weight * (1 / tl.load(int8_scale_ptr + row)), -127.0, 127.0)
    tl.store(out_ptr + row * K + column, rounded(weight).to(tl.int8))


def _new_codes(packed: Tensor, *others: Tensor) -> Tensor:
    rows, width = len(packed), 2 * packed.shape[1]
    if rows % CODEBOOK_ROWS or width % GROUP or not all(x.is_contiguous() for x in (packed, *others)):
        raise ValueError(f"a weight must be dense, in whole tiles of {CODEBOOK_ROWS} x {GROUP}, not {rows} x {width}")
    return packed.new_empty(rows, width, dtype=torch.int8)


def expand_int4(packed: Tensor, steps: Tensor, codebooks: Tensor) -> Tensor:
    out = _new_codes(packed, steps, codebooks)
    groups = out.numel() // CODEBOOK_GROUP
    if len(packed) % (len(codebooks) * CODEBOOK_ROWS):
        raise ValueError(
            f"{len(codebooks)} codebooks cannot each have whole groups of {CODEBOOK_ROWS} of {len(packed)}"
        )
    programs, operands = groups // (THREADS.value * ITERATIONS.value), (packed.view(torch.int64), steps, codebooks)
    triton_launcher.launch(expand_int4_kernel, (programs,), *operands, out.view(torch.int32), groups // len(codebooks))
    return out


def expand_low_rank(
    packed: Tensor, multiples: Tensor, scale: Tensor, up: Tensor, down: Tensor, int8_scale: Tensor
) -> Tensor:
    out = _new_codes(*(operands := (packed, multiples, scale, up, down, int8_scale)))
    tiles = out.shape[1] // INT4_GROUP, len(out) // INT4_GROUP
    triton_launcher.launch(expand_low_rank_kernel, tiles, *operands, out, K=out.shape[1], rank=len(down))
    return out
