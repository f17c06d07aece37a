import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import four_bit, triton_launcher
from ..common.four_bit import Branch, split
from ..common.hadamard import GROUP
from ..common.nibbles import CODEBOOK_GROUP, CODEBOOK_ROWS
from ..common.triton_primitives import rounded

THREADS, ITERATIONS = tl.constexpr(128), tl.constexpr(4)
TILE, RANK = tl.constexpr(64), tl.constexpr(four_bit.RANK)  # a tile's rows, columns and rank at a time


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
    codes_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    down_ptr: tl.tensor,
    down_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    K: tl.tensor,
) -> None:
    first, within = tl.program_id(0) * TILE, tl.arange(0, TILE)
    row, column = (tl.program_id(1).to(tl.int64) * TILE + within)[:, None], (first + within)[None, :]
    codes_ptr += row * (RANK + K // 2)
    branch = tl.zeros((TILE, TILE), tl.float32)
    for rank in tl.static_range(0, RANK, TILE):
        up, down = (
            tl.load(codes_ptr + rank + within[None, :]),
            tl.load(down_ptr + (rank + within)[:, None] * K + column),
        )
        branch = tl.dot(up.to(tl.float32).to(tl.bfloat16), down.to(tl.float32).to(tl.bfloat16), branch)
    pairs = tl.load(codes_ptr + RANK + first // 2 + tl.arange(0, TILE // 2)[None, :]).to(tl.int32)
    weight = tl.interleave(pairs << 28 >> 28, pairs >> 4).to(tl.float32) + branch * tl.load(down_scale_ptr)
    weight = tl.clamp(weight * tl.load(gain_ptr + row), -127.0, 127.0)
    tl.store(out_ptr + row * K + column, rounded(weight).to(tl.int8))


def _new_codes(packed: torch.Size, *tensors: Tensor) -> Tensor:
    rows, width = packed[0], 2 * packed[1]
    if rows % CODEBOOK_ROWS or width % GROUP or not all(x.is_contiguous() for x in tensors):
        raise ValueError(f"a weight must be dense, in whole tiles of {CODEBOOK_ROWS} x {GROUP}, not {rows} x {width}")
    return tensors[0].new_empty(rows, width, dtype=torch.int8)


def expand_int4(packed: Tensor, steps: Tensor, codebooks: Tensor) -> Tensor:
    out = _new_codes(packed.shape, packed, steps, codebooks)
    groups = out.numel() // CODEBOOK_GROUP
    if len(packed) % (len(codebooks) * CODEBOOK_ROWS):
        raise ValueError(
            f"{len(codebooks)} codebooks cannot each have whole groups of {CODEBOOK_ROWS} of {len(packed)}"
        )
    programs, operands = groups // (THREADS.value * ITERATIONS.value), (packed.view(torch.int64), steps, codebooks)
    triton_launcher.launch(expand_int4_kernel, (programs,), *operands, out.view(torch.int32), groups // len(codebooks))
    return out


def expand_low_rank(codes: Tensor, gain: Tensor, branch: Branch) -> Tensor:
    out = _new_codes(split(codes)[1].shape, codes, gain, *branch)
    tiles = out.shape[1] // TILE.value, len(out) // TILE.value
    triton_launcher.launch(expand_low_rank_kernel, tiles, codes.view(torch.int8), gain, *branch, out, K=out.shape[1])
    return out
