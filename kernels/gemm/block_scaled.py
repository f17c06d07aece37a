"""MXFP8 operands, on Blackwell's block-scaled instructions. Elsewhere Triton emulates those, rightly but slowly."""

import triton
import triton.language as tl
from torch import Tensor

from ..common import triton_launcher
from ..gpu import Tuning
from . import Epilogue, Vector, checked_sizes
from .tiles import finish, store_tile, tile_corner

TILE = tl.constexpr(128)  # rows, columns and depth: what one tile of swizzled scales covers


@triton.jit
def _load_scales(tile_ptr: tl.tensor) -> tl.tensor:
    """512 swizzled bytes as [128 rows, 4 blocks]."""
    swizzled = tl.load(tile_ptr + tl.arange(0, 32)[:, None] * 16 + tl.arange(0, 16)[None, :])
    return tl.reshape(tl.permute(tl.reshape(swizzled, (32, 4, 4)), (1, 0, 2)), (TILE, 4))


@triton.jit(do_not_specialize=["M"])
def block_scaled_gemm_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    a_swizzled_ptr: tl.tensor,
    b_swizzled_ptr: tl.tensor,
    vector_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    out_stride: tl.tensor,
    EPILOGUE: tl.constexpr,
) -> None:
    m, n = tile_corner(tl.program_id(0), M, N, TILE, TILE)
    within, iterations = tl.arange(0, TILE), K // TILE
    a_at, b_at = tl.minimum(within, M - 1 - m)[:, None] * K + within[None, :], within[None, :] * K + within[:, None]
    a_ptr += m.to(tl.int64) * K
    b_ptr += n.to(tl.int64) * K
    a_swizzled_ptr += (m // TILE).to(tl.int64) * iterations * 512
    b_swizzled_ptr += (n // TILE).to(tl.int64) * iterations * 512
    acc = tl.zeros((TILE, TILE), tl.float32)
    for iteration in range(iterations):
        a, a_scales = tl.load(a_ptr + iteration * TILE + a_at), _load_scales(a_swizzled_ptr + iteration * 512)
        b, b_scales = tl.load(b_ptr + iteration * TILE + b_at), _load_scales(b_swizzled_ptr + iteration * 512)
        acc = tl.dot_scaled(a, a_scales, "e4m3", b, b_scales, "e4m3", acc)
    y, column = finish(acc, tl.full((TILE,), 1.0, tl.float32), None, vector_ptr, n, N, EPILOGUE, False)
    store_tile(out_ptr, out_stride, y, m, column, M, N, EPILOGUE)


def block_scaled_gemm(
    a: Tensor,
    a_swizzled: Tensor,
    b: Tensor,
    b_swizzled: Tensor,
    out: Tensor,
    epilogue: Epilogue,
    vector: Vector = None,
    *,
    tuning: Tuning,
) -> None:
    m, n, k = checked_sizes(a, b, out, epilogue, TILE.value)
    if n % TILE.value:
        raise ValueError(f"b needs a multiple of {TILE.value} rows, not {n}")
    tiles, operands = triton.cdiv(m, TILE.value) * (n // TILE.value), (a, b, out, a_swizzled, b_swizzled, vector)
    options = {"EPILOGUE": int(epilogue), "num_warps": 8, "num_stages": tuning.block_scaled_stages}
    triton_launcher.launch(block_scaled_gemm_kernel, (tiles,), *operands, m, n, k, out.stride(0), **options)
