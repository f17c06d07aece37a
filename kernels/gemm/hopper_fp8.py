"""Hopper's GEMM for FP8 operands with one scale a row.

Triton's own launcher makes its descriptors, so this is the one kernel that needs a C compiler.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..gpu import LONG_SUM, Tuning, multiprocessors
from . import Epilogue, checked_sizes
from .tiles import ADD_GATED, SLICE, finish, halves, tile_corner


@triton.jit(do_not_specialize=["M"])
def descriptor_gemm_kernel(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    a_scale_ptr: tl.tensor,
    b_scale_ptr: tl.tensor,
    vector_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    EPILOGUE: tl.constexpr,
    RAGGED_N: tl.constexpr,
    PROGRAMS: tl.constexpr,
    ITERATIONS_A_SUM: tl.constexpr,
) -> None:
    """Persistent: the next tile's loads run under this tile's epilogue. The copy engine clips ragged edges."""
    BM: tl.constexpr = a.block_shape[0]
    BN: tl.constexpr = b.block_shape[0]
    BK: tl.constexpr = a.block_shape[1]
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N, BN), PROGRAMS, flatten=True):
        m, n = tile_corner(tile, M, N, BM, BN)
        acc = tl.zeros((BM, BN), tl.float32)
        total = tl.zeros((BM, BN), tl.float32 if BN == SLICE else tl.bfloat16)  # as the registers allow
        for k in range(tl.cdiv(K, BK)):
            acc = tl.dot(a.load([m, k * BK]), b.load([n, k * BK]).T, acc)
            if ITERATIONS_A_SUM and k % ITERATIONS_A_SUM == ITERATIONS_A_SUM - 1:
                total, acc = (acc + total).to(total.dtype), tl.zeros_like(acc)
        if ITERATIONS_A_SUM:
            acc += total
        rows = m + tl.arange(0, BM)
        a_scale = tl.load(a_scale_ptr + rows, rows < M, 0.0)
        slices = (acc,) if BN == SLICE else halves(acc)
        for i in tl.static_range(BN // SLICE):
            y, column = finish(slices[i], a_scale, b_scale_ptr, vector_ptr, n + i * SLICE, N, EPILOGUE, RAGGED_N)
            if EPILOGUE == ADD_GATED:
                # Not for a race, as each element has one writer: the engine adds without our waiting for a load.
                out.atomic_add([m, column], y.to(out.dtype))
            else:
                out.store([m, column], y.to(out.dtype))


def fp8_gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    out: Tensor,
    epilogue: Epilogue,
    vector: Tensor | None = None,
    *,
    tuning: Tuning,
) -> None:
    tile = (a.shape[1] > LONG_SUM and tuning.long_fp8_gemm) or tuning.fp8_gemm
    assert tile is not None
    m, n, k = checked_sizes(a, b, out, epilogue, tile.depth)
    tiles, programs = triton.cdiv(m, tile.rows) * triton.cdiv(n, tile.columns), multiprocessors(a.device)
    descriptor_gemm_kernel[(min(tiles, programs),)](
        TensorDescriptor.from_tensor(a, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(b, [tile.columns, tile.depth]),
        TensorDescriptor.from_tensor(out, [tile.rows, SLICE.value * out.shape[1] // n]),
        a_scale,
        b_scale,
        vector,
        M=m,
        N=n,
        K=k,
        EPILOGUE=int(epilogue),
        RAGGED_N=n % tile.columns > 0,
        PROGRAMS=programs,
        ITERATIONS_A_SUM=tile.iterations_a_sum,
        num_warps=tile.warps,
        num_stages=tile.stages - (out.itemsize == 4),  # an fp32 slice takes one stage's shared memory
    )
