"""One program a row. The row stays in registers as power-of-two chunks, so it is read once."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ..common.hadamard import GROUP

LARGEST_CHUNK = 4096


@triton.jit
def load_row(
    row_ptr: tl.tensor, modulation_ptr: tl.tensor, eps: tl.tensor, CHUNK: tl.constexpr, CHUNKS: tl.constexpr
) -> tuple:
    """With a modulation, as LayerNorm(row) * (1 + modulation)."""
    columns = tl.arange(0, CHUNK)
    chunks = ()  # type: tuple
    for i in tl.static_range(CHUNKS):
        chunks += (tl.load(row_ptr + i * CHUNK + columns),)

    if modulation_ptr is not None:
        total, squares = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
        for i in tl.static_range(CHUNKS):
            total += chunks[i].to(tl.float32)
        mean = tl.sum(total) / (CHUNK * CHUNKS)
        for i in tl.static_range(CHUNKS):
            centred = chunks[i].to(tl.float32) - mean
            squares += centred * centred
        inverse_deviation = tl.rsqrt(tl.sum(squares) / (CHUNK * CHUNKS) + eps)
        modulated = ()  # type: tuple
        for i in tl.static_range(CHUNKS):
            modulation = tl.load(modulation_ptr + i * CHUNK + columns).to(tl.float32)
            modulated += ((chunks[i].to(tl.float32) - mean) * inverse_deviation * (1 + modulation),)
        chunks = modulated
    return chunks


def row_options(x: Tensor) -> dict[str, int]:
    """For the launch of a kernel that calls `load_row`."""
    width = x.shape[1]
    if width % GROUP or x.stride(1) != 1:
        raise ValueError(f"x needs dense rows of a multiple of {GROUP}: got {tuple(x.shape)}, strides {x.stride()}")
    chunk = math.gcd(width, LARGEST_CHUNK)
    warps = min(4 if width <= 3 * LARGEST_CHUNK else 8, chunk // GROUP)  # the row must fit their registers
    return {"x_stride": x.stride(0), "CHUNK": chunk, "CHUNKS": width // chunk, "num_warps": warps}
