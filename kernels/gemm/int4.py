"""Launches `int4.cu`. Triton has no 4-bit integer type."""

from ctypes import c_longlong
from pathlib import Path

from torch import Tensor

from ..common import cuda_launcher
from ..gpu import Tuning
from . import Epilogue, Vector, checked_sizes, checked_vector

SOURCE = Path(__file__).with_suffix(".cu")
TILE, ROW_BYTES, THREADS = 128, 128, 256
STAGE_BYTES = TILE * (2 * ROW_BYTES + 4 * 4 + 4)


def int4_gemm(
    a: Tensor,
    a_scales: Tensor,
    projected: Tensor,
    b: Tensor,
    b_multiples: Tensor,
    b_scale: Tensor,
    up: Tensor,
    out: Tensor,
    epilogue: Epilogue,
    vector: Vector = None,
    *,
    tuning: Tuning,
) -> None:
    (m, n, row_bytes), rank = checked_sizes(a, b, out, epilogue, ROW_BYTES), up.shape[1]
    operands = [a, a_scales, projected, b, b_multiples, b_scale, up]
    if n % TILE or 2 * rank % ROW_BYTES:
        raise ValueError(f"b needs a multiple of {TILE} rows and of {ROW_BYTES // 2} in rank, not {n} and {rank}")
    if any(not x.is_contiguous() or x.data_ptr() % 16 for x in operands) or (out.stride(0) | out.storage_offset()) % 2:
        raise ValueError("the operands must be dense and aligned to 16 bytes, and out's rows to two values")
    stages, vector = tuning.int4_stages, checked_vector(vector, out, epilogue)
    kernel = cuda_launcher.kernel(
        SOURCE, "int4_gemm_kernel", THREADS, stages * STAGE_BYTES, OUT=out.dtype, STAGES=stages
    )
    sizes = c_longlong(out.stride(0)), m, n, 2 * row_bytes, rank, epilogue
    kernel.launch(a.device, -(-m // TILE) * (n // TILE), *operands, out, vector, *sizes)
