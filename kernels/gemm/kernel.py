"""INT8 or FP8 operands, with one scale a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..gpu import LONG_SUM, Tuning, multiprocessors
from . import Epilogue, checked_sizes
from .tiles import ADD_GATED, SLICE, finish, halves, store_tile, tile_corner

# The pointer loop's products a turn. One is 7% faster, but given one, Triton 3.8 carries its operands over in
# registers, a byte each, and spills.
PARTS = 1 if triton.__version__.startswith("3.6.") else 2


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
    TURNS_A_SUM: tl.constexpr,
) -> None:
    """Persistent: the next tile's loads run under this tile's epilogue. The copy engine clips ragged edges."""
    BM: tl.constexpr = a.block_shape[0]
    BN: tl.constexpr = b.block_shape[0]
    BK: tl.constexpr = a.block_shape[1]
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N, BN), PROGRAMS, flatten=True):
        m, n = tile_corner(tile, M, N, BM, BN)
        acc = tl.zeros((BM, BN), tl.int32 if a.dtype == tl.int8 else tl.float32)
        total = tl.zeros((BM, BN), tl.float32 if BN == SLICE else tl.bfloat16)  # as the registers allow
        for k in range(tl.cdiv(K, BK)):
            acc = tl.dot(a.load([m, k * BK]), b.load([n, k * BK]).T, acc, out_dtype=acc.dtype)
            if TURNS_A_SUM and k % TURNS_A_SUM == TURNS_A_SUM - 1:
                total, acc = (acc + total).to(total.dtype), tl.zeros_like(acc)
        if TURNS_A_SUM:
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


@triton.jit
def _add_product(acc: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.int8:
        acc = tl.dot(a, b, acc, out_dtype=tl.int32)
    else:  # added outside the tensor core, whose FP8 sums drift; the option keeps Triton from undoing that
        acc += tl.dot(a, b, max_num_imprecise_acc=a.shape[1])
    return acc


@triton.jit(do_not_specialize=["M"])
def pointer_gemm_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    a_scale_ptr: tl.tensor,
    b_scale_ptr: tl.tensor,
    vector_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    out_stride: tl.tensor,
    EPILOGUE: tl.constexpr,
    RAGGED_N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """For cards without a copy engine, where Triton's emulated descriptors are 30 times slower than this loop."""
    tl.static_assert(BN == SLICE)
    m, n = tile_corner(tl.program_id(0), M, N, BM, BN)
    # Rows past the edge repeat the last one, which keeps masks out of the loop.
    a_rows, depth = tl.minimum(tl.arange(0, BM), M - 1 - m), tl.arange(0, BK)
    a_at = a_rows[:, None] * K + depth[None, :]
    a_ptr += m.to(tl.int64) * K
    b_ptr += n.to(tl.int64) * K
    left = tl.zeros((BM, BN // PARTS), tl.int32 if a_ptr.dtype.element_ty == tl.int8 else tl.float32)
    right, b_rows = left, tl.arange(0, BN // PARTS)[None, :]
    left_at = tl.minimum(b_rows, N - 1 - n) * K + depth[:, None]
    right_at = tl.minimum(b_rows + BN // 2, N - 1 - n) * K + depth[:, None]
    for k in range(0, K, BK):
        a = tl.load(a_ptr + k + a_at)
        left = _add_product(left, a, tl.load(b_ptr + k + left_at))
        if PARTS == 2:
            right = _add_product(right, a, tl.load(b_ptr + k + right_at))
    acc = left if PARTS == 1 else tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (BM, BN))

    y, column = finish(acc, tl.load(a_scale_ptr + m + a_rows), b_scale_ptr, vector_ptr, n, N, EPILOGUE, RAGGED_N)
    store_tile(out_ptr, out_stride, y, m, column, M, N, EPILOGUE)


def row_scaled_gemm(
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
    fp8_tile = (a.shape[1] > LONG_SUM and tuning.long_fp8_gemm) or tuning.fp8_gemm
    tile = tuning.gemm if a.dtype == torch.int8 else fp8_tile
    m, n, k = checked_sizes(a, b, out, epilogue, tile.depth)
    tiles = triton.cdiv(m, tile.rows) * triton.cdiv(n, tile.columns)
    shared = {"M": m, "N": n, "K": k, "EPILOGUE": int(epilogue), "RAGGED_N": n % tile.columns > 0}
    if tuning.descriptors:
        programs = multiprocessors(a.device)
        descriptor_gemm_kernel[(min(tiles, programs),)](
            TensorDescriptor.from_tensor(a, [tile.rows, tile.depth]),
            TensorDescriptor.from_tensor(b, [tile.columns, tile.depth]),
            TensorDescriptor.from_tensor(out, [tile.rows, SLICE.value * out.shape[1] // n]),
            a_scale,
            b_scale,
            vector,
            PROGRAMS=programs,
            TURNS_A_SUM=tile.turns_a_sum,
            num_warps=tile.warps,
            num_stages=tile.stages - (out.itemsize == 4),  # an fp32 slice takes one stage's shared memory
            **shared,
        )
    else:
        pointer_gemm_kernel[(tiles,)](
            a,
            b,
            out,
            a_scale,
            b_scale,
            vector,
            out_stride=out.stride(0),
            BM=tile.rows,
            BN=tile.columns,
            BK=tile.depth,
            PARTS=PARTS,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **shared,
        )
