import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..gpu import Tuning, multiprocessors
from . import SWIGLU_RUN, Epilogue

SWIGLU = tl.constexpr(int(Epilogue.SWIGLU))
ADD_GATED = tl.constexpr(int(Epilogue.ADD_GATED))
BIASED = tl.constexpr(int(Epilogue.BIASED))
SLICE = tl.constexpr(2 * SWIGLU_RUN)  # accumulator columns that the epilogue takes at a time
BAND = tl.constexpr(16)  # row tiles that walk the weight together, so that it stays in L2


@triton.jit
def _tile_corner(tile: tl.tensor, M: tl.tensor, N: tl.tensor, BM: tl.constexpr, BN: tl.constexpr) -> tuple:
    band_tiles = BAND * tl.cdiv(N, BN)
    first = tile // band_tiles * BAND
    height = tl.minimum(tl.cdiv(M, BM) - first, BAND)
    return (first + tile % band_tiles % height) * BM, tile % band_tiles // height * BN


@triton.jit
def _halves(x: tl.tensor) -> tuple:
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _finish(
    acc: tl.tensor,
    a_scale: tl.tensor,
    b_scale_ptr: tl.tensor,
    vector_ptr: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    EPILOGUE: tl.constexpr,
    RAGGED_N: tl.constexpr,
) -> tuple:
    """int32 [BM, SLICE] at column n -> the fp32 values to store or add, and their column in the output."""
    first, columns = n.to(tl.int64), tl.arange(0, SLICE)
    if RAGGED_N:  # a variant of its own: the clamp costs an address for each column
        columns = tl.minimum(columns, N - 1 - n)
    b_scale = tl.load(b_scale_ptr + first + columns)
    if EPILOGUE == ADD_GATED:
        b_scale *= tl.load(vector_ptr + first + columns).to(tl.float32)
    y = acc.to(tl.float32) * a_scale[:, None] * b_scale[None, :]
    if EPILOGUE == BIASED:
        y += tl.load(vector_ptr + first + columns).to(tl.float32)[None, :]
    if EPILOGUE == SWIGLU:
        gate, up = _halves(y)
        y, n = tl.fdiv(gate, 1 + tl.exp2(-1.44269504 * gate)) * up, n // 2
    return y, n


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
) -> None:
    """Persistent: the next tile's loads run under this tile's epilogue. The copy engine clips ragged edges."""
    BM: tl.constexpr = a.block_shape[0]
    BN: tl.constexpr = b.block_shape[0]
    BK: tl.constexpr = a.block_shape[1]
    tl.static_assert(BN == 2 * SLICE)
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N, BN), PROGRAMS, flatten=True):
        m, n = _tile_corner(tile, M, N, BM, BN)
        acc = tl.zeros((BM, BN), tl.int32)
        for k in range(tl.cdiv(K, BK)):
            acc = tl.dot(a.load([m, k * BK]), b.load([n, k * BK]).T, acc, out_dtype=tl.int32)
        rows = m + tl.arange(0, BM)
        a_scale = tl.load(a_scale_ptr + rows, rows < M, 0.0)
        slices = _halves(acc)
        for i in tl.static_range(2):
            y, column = _finish(slices[i], a_scale, b_scale_ptr, vector_ptr, n + i * SLICE, N, EPILOGUE, RAGGED_N)
            if EPILOGUE == ADD_GATED:
                # Not for a race, as each element has one writer: the engine adds without our waiting for a load.
                out.atomic_add([m, column], y.to(out.dtype))
            else:
                out.store([m, column], y.to(out.dtype))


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
) -> None:
    """For cards without a copy engine, where Triton's emulated descriptors are 30 times slower than this loop."""
    tl.static_assert(BN == SLICE)
    m, n = _tile_corner(tl.program_id(0), M, N, BM, BN)
    rows, depth = tl.arange(0, BM), tl.arange(0, BK // 2)
    # Rows past the edge repeat the last one, which keeps masks out of the loop.
    a_rows, b_rows = tl.minimum(rows, M - 1 - m), tl.minimum(tl.arange(0, BN), N - 1 - n)
    a_at, b_at = a_rows[:, None] * K + depth[None, :], b_rows[None, :] * K + depth[:, None]
    a_ptr += m.to(tl.int64) * K
    b_ptr += n.to(tl.int64) * K
    acc = tl.zeros((BM, BN), tl.int32)
    for k in range(0, K, BK):
        # Two products a turn: given one, Triton 3.8 carries its operands over in registers, a byte each, and spills.
        for half in tl.static_range(2):
            at = k + half * (BK // 2)
            acc = tl.dot(tl.load(a_ptr + at + a_at), tl.load(b_ptr + at + b_at), acc, out_dtype=tl.int32)

    y, column = _finish(acc, tl.load(a_scale_ptr + m + a_rows), b_scale_ptr, vector_ptr, n, N, EPILOGUE, RAGGED_N)
    columns = column + tl.arange(0, y.shape[1])
    inside = (m + rows < M)[:, None] & (columns < (N // 2 if EPILOGUE == SWIGLU else N))[None, :]
    out_ptr += (m + rows).to(tl.int64)[:, None] * out_stride + columns[None, :]
    y = y.to(out_ptr.dtype.element_ty)
    if EPILOGUE == ADD_GATED:
        y = y.to(tl.float32) + tl.load(out_ptr, inside).to(tl.float32)
    tl.store(out_ptr, y, inside)


def int8_gemm(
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
    (m, k), n, tile = a.shape, len(b), tuning.gemm
    narrowing = 2 if epilogue is Epilogue.SWIGLU else 1
    if b.shape[1] != k or k % tile.depth or out.shape != (m, n // narrowing):
        raise ValueError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)} transposed into {tuple(out.shape)}")
    if not (a.is_contiguous() and b.is_contiguous() and out.stride(1) == 1):
        raise ValueError(f"a, b and out need dense rows: got strides {a.stride()}, {b.stride()}, {out.stride()}")
    tiles = triton.cdiv(m, tile.rows) * triton.cdiv(n, tile.columns)
    shared = {"M": m, "N": n, "K": k, "EPILOGUE": int(epilogue), "RAGGED_N": n % tile.columns > 0}
    if tuning.descriptors:
        programs = multiprocessors(a.device)
        descriptor_gemm_kernel[(min(tiles, programs),)](
            TensorDescriptor.from_tensor(a, [tile.rows, tile.depth]),
            TensorDescriptor.from_tensor(b, [tile.columns, tile.depth]),
            TensorDescriptor.from_tensor(out, [tile.rows, SLICE.value // narrowing]),
            a_scale,
            b_scale,
            vector,
            PROGRAMS=programs,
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
            num_warps=tile.warps,
            num_stages=tile.stages,
            **shared,
        )
