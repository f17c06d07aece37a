"""One program a row. The row stays in registers as power-of-two chunks, so it is read once."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ..common.hadamard import GROUP

LARGEST_CHUNK = 4096


@triton.jit
def in_row(first: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Of a chunk's columns. Only the last chunk's mask is not a constant."""
    return tl.full((CHUNK,), True, tl.int1) if first + CHUNK <= WIDTH else tl.arange(0, CHUNK) < WIDTH - first


@triton.jit
def load_row(
    row_ptr: tl.tensor, modulation_ptr: tl.tensor, eps: tl.tensor, CHUNK: tl.constexpr, WIDTH: tl.constexpr
) -> tuple:
    """With a modulation, as LayerNorm(row) * (1 + modulation). Columns past the row's end are 0."""
    CHUNKS: tl.constexpr = (WIDTH + CHUNK - 1) // CHUNK
    columns = tl.arange(0, CHUNK)
    chunks = ()  # type: tuple
    for i in tl.static_range(CHUNKS):
        chunks += (tl.load(row_ptr + i * CHUNK + columns, in_row(i * CHUNK, CHUNK, WIDTH), 0.0),)

    if modulation_ptr is not None:
        total, squares = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
        for i in tl.static_range(CHUNKS):
            total += chunks[i].to(tl.float32)
        mean = tl.sum(total) / WIDTH
        centred = ()  # type: tuple
        for i in tl.static_range(CHUNKS):
            centred += (tl.where(in_row(i * CHUNK, CHUNK, WIDTH), chunks[i].to(tl.float32) - mean, 0.0),)
            squares += centred[i] * centred[i]
        inverse_deviation = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
        modulated = ()  # type: tuple
        for i in tl.static_range(CHUNKS):
            modulation = tl.load(modulation_ptr + i * CHUNK + columns, in_row(i * CHUNK, CHUNK, WIDTH), 0.0)
            modulated += (centred[i] * inverse_deviation * (1 + modulation.to(tl.float32)),)
        chunks = modulated
    return chunks


def row_options(x: Tensor) -> dict[str, int]:
    """For the launch of a kernel that calls `load_row`."""
    width = x.shape[1]
    if width % GROUP or x.stride(1) != 1:
        raise ValueError(f"x needs dense rows of a multiple of {GROUP}: got {tuple(x.shape)}, strides {x.stride()}")
    # The row must fit their registers. A chunk gives each warp at least a group, so it may pass the row's end.
    warps = min(4 if width <= 3 * LARGEST_CHUNK else 8, triton.next_power_of_2(width // GROUP))
    chunk = max(math.gcd(width, LARGEST_CHUNK), warps * GROUP)
    return {"x_stride": x.stride(0), "CHUNK": chunk, "WIDTH": width, "num_warps": warps}
