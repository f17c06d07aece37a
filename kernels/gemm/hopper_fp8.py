"""Hopper's GEMM for FP8 operands with one scale a row.

Triton's own launcher makes its descriptors, so this is the one kernel that needs a C compiler.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..gpu import LONG_SUM, Tuning, multiprocessors
from . import Epilogue, Vector, checked_sizes
from .tiles import ADD_GATED, SLICE, finish, halves, tile_corner

ROWS = 128  # of a tile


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
    vector: Vector = None,
    *,
    tuning: Tuning,
) -> None:
    columns, depth, stages, a_sum = (128, 256, 3, 512) if tuning.short_sums else (256, 128, 4, LONG_SUM)
    m, n, k = checked_sizes(a, b, out, epilogue, depth)
    tiles, programs = triton.cdiv(m, ROWS) * triton.cdiv(n, columns), multiprocessors(a.device)
    boxes = [ROWS, depth], [columns, depth], [ROWS, SLICE.value * out.shape[1] // n]
    operands = *map(TensorDescriptor.from_tensor, (a, b, out), boxes), a_scale, b_scale, vector
    iterations = a_sum // depth if tuning.short_sums or k > a_sum else 0  # leaving the tensor core is a sixth slower
    variant = {"EPILOGUE": int(epilogue), "RAGGED_N": n % columns > 0, "ITERATIONS_A_SUM": iterations}
    stages -= out.itemsize == 4  # an fp32 slice takes one stage's shared memory
    kernel = descriptor_gemm_kernel[(min(tiles, programs),)]
    kernel(*operands, M=m, N=n, K=k, PROGRAMS=programs, num_warps=8, num_stages=stages, **variant)
