"""How attention's kernels find a head in q, k, v or the output, at any strides and past 2^32 elements."""

import triton
import triton.language as tl
from torch import Tensor


def strides_of(x: Tensor) -> tuple[int, int, int]:
    """Between the tokens, the batch rows and the heads of [S, H, D] or [S, B, H, D]."""
    if x.stride(-1) != 1:
        raise ValueError(f"a head's channels must be adjacent, but the strides are {x.stride()}")
    return x.stride(0), x.stride(1) if x.ndim == 4 else 0, x.stride(-2)


@triton.jit
def row_pointers(
    x_ptr: tl.tensor, strides: tl.tuple, head: tl.tensor, row_heads: tl.tensor, tokens: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """[tokens, D] of one head, which is counted across batch rows of `row_heads` each."""
    batch, head = (head // row_heads).to(tl.int64), (head % row_heads).to(tl.int64)
    x_ptr += batch * strides[1] + head * strides[2]
    return x_ptr + tokens.to(tl.int64)[:, None] * strides[0] + tl.arange(0, D)[None, :]


@triton.jit
def keys_that_count(counts_ptr: tl.tensor, head: tl.tensor, row_heads: tl.tensor, length: tl.tensor) -> tl.tensor:
    if counts_ptr is not None:
        length = tl.load(counts_ptr + head // row_heads)
    return length
