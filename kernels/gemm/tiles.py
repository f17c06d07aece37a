"""What the Triton GEMMs share: which tile a program takes, and what becomes of its sums."""

import triton
import triton.language as tl

from . import SWIGLU_GROUP, Epilogue

SWIGLU = tl.constexpr(int(Epilogue.SWIGLU))
ADD_GATED = tl.constexpr(int(Epilogue.ADD_GATED))
BIASED = tl.constexpr(int(Epilogue.BIASED))
SLICE = tl.constexpr(2 * SWIGLU_GROUP)  # accumulator columns that the epilogue takes at a time
BAND = tl.constexpr(16)  # row tiles that walk the weight together, so that it stays in L2


@triton.jit
def tile_corner(tile: tl.tensor, M: tl.tensor, N: tl.tensor, BM: tl.constexpr, BN: tl.constexpr) -> tuple:
    band_tiles = BAND * tl.cdiv(N, BN)
    first = tile // band_tiles * BAND
    height = tl.minimum(tl.cdiv(M, BM) - first, BAND)
    return (first + tile % band_tiles % height) * BM, tile % band_tiles // height * BN


@triton.jit
def halves(x: tl.tensor) -> tuple:
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def finish(
    acc: tl.tensor,
    a_scale: tl.tensor,
    b_scale_ptr: tl.tensor,
    vector_ptr: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    EPILOGUE: tl.constexpr,
    RAGGED_N: tl.constexpr,
) -> tuple:
    """Sums [BM, SLICE] at column n -> the fp32 values to store or add, and their column in the output."""
    first, columns = n.to(tl.int64), tl.arange(0, SLICE)
    if RAGGED_N:  # a variant of its own: the clamp costs an address for each column
        columns = tl.minimum(columns, N - 1 - n)
    b_scale = tl.full((SLICE,), 1.0, tl.float32) if b_scale_ptr is None else tl.load(b_scale_ptr + first + columns)
    if EPILOGUE == ADD_GATED:
        b_scale *= tl.load(vector_ptr + first + columns).to(tl.float32)
    y = acc.to(tl.float32) * a_scale[:, None] * b_scale[None, :]
    if EPILOGUE == BIASED:
        y += tl.load(vector_ptr + first + columns).to(tl.float32)[None, :]
    if EPILOGUE == SWIGLU:
        gate, up = halves(y)
        y, n = tl.fdiv(gate, 1 + tl.exp2(-1.44269504 * gate)) * up, n // 2
    return y, n


@triton.jit
def store_tile(
    out_ptr: tl.tensor,
    out_stride: tl.tensor,
    y: tl.tensor,
    m: tl.tensor,
    column: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    EPILOGUE: tl.constexpr,
) -> None:
    rows, columns = m + tl.arange(0, y.shape[0]), column + tl.arange(0, y.shape[1])
    inside = (rows < M)[:, None] & (columns < (N // 2 if EPILOGUE == SWIGLU else N))[None, :]
    out_ptr += rows.to(tl.int64)[:, None] * out_stride + columns[None, :]
    y = y.to(out_ptr.dtype.element_ty)
    if EPILOGUE == ADD_GATED:
        y = y.to(tl.float32) + tl.load(out_ptr, inside).to(tl.float32)
    tl.store(out_ptr, y, inside)
