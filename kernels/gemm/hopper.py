"""Launches `hopper.cu`, whose sizes these are."""

from pathlib import Path

from torch import Tensor

from ..common import cuda_launcher
from ..common.cuda_launcher import aligned, require_aligned
from ..common.tensor_map import BOX_ROW_BYTES, tensor_map
from ..gpu import multiprocessors
from . import Epilogue, Vector, checked_scale, checked_sizes, checked_vector

SOURCE = Path(__file__).with_suffix(".cu")
ROWS, COLUMNS, DEPTH, STAGES, CLUSTER = 128, 256, 128, 4, 2
WARP_ROWS, THREADS = 16, 384
SHARED_BYTES = STAGES * ((ROWS + COLUMNS) * DEPTH + 16) + 2 * ROWS * BOX_ROW_BYTES  # stages with barriers; boxes


def int8_gemm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, out: Tensor, epilogue: Epilogue, vector: Vector = None
) -> None:
    (m, n, k), a, b = checked_sizes(a, b, out, epilogue, DEPTH), aligned(a), aligned(b)
    require_aligned("out", out)
    if n % 2:
        raise ValueError(f"b needs an even number of rows, not {n}")
    factors = checked_scale(a_scale, a), checked_scale(b_scale, b), checked_vector(vector, out, epilogue)
    maps = tensor_map(a, ROWS), tensor_map(b, COLUMNS // CLUSTER), tensor_map(out, WARP_ROWS)
    clusters = min(-(-m // (CLUSTER * ROWS)) * -(-n // COLUMNS), multiprocessors(a.device) // CLUSTER)
    variant = {"OUT": out.dtype, "EPILOGUE": epilogue.name}
    kernel = cuda_launcher.kernel(SOURCE, "hopper_gemm_kernel", THREADS, SHARED_BYTES, **variant)
    kernel.launch(a.device, CLUSTER * clusters, *maps, *factors, m, n, k)
