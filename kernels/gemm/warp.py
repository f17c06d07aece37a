"""Launches `warp.cu`, whose sizes these are."""

from ctypes import c_longlong
from pathlib import Path

import torch
from torch import Tensor

from ..common import cuda_launcher
from ..common.cuda_launcher import aligned, require_aligned
from ..gpu import multiprocessors
from . import SWIGLU_GROUP, Epilogue, Vector, checked_scale, checked_sizes, checked_vector

SOURCE = Path(__file__).with_suffix(".cu")
# With a tile's rows. FP8 adds its products outside the tensor core, which leaves registers for half as many.
INSTRUCTIONS = {torch.int8: ("Int8", "int", 128), torch.float8_e4m3fn: ("Fp8", "float", 64)}
COLUMNS, DEPTH, STAGES, THREADS = 256, 64, 4, 256


def output_arguments(out: Tensor, n: int, tile_rows: int, epilogue: Epilogue, vector: Vector) -> tuple[int, tuple]:
    """For `warp_output.cuh`, after the number of blocks to launch."""
    require_aligned("out", out)
    if (m := out.shape[0]) > 1 and out.stride(0) % 8:
        raise ValueError(f"the rows of out must be a multiple of 8 values apart, not {out.stride(0)}")
    if n % (multiple := 2 * SWIGLU_GROUP if epilogue is Epilogue.SWIGLU else 8):
        raise ValueError(f"b needs a multiple of {multiple} rows, not {n}")
    rows, columns = -(-m // tile_rows), -(-n // COLUMNS)
    arguments = checked_vector(vector, out, epilogue), out, c_longlong(out.stride(0) // 8), m, n, rows, columns
    return min(rows * columns, multiprocessors(out.device)), arguments


def row_scaled_gemm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, out: Tensor, epilogue: Epilogue, vector: Vector = None
) -> None:
    (_, n, k), a, b = checked_sizes(a, b, out, epilogue, DEPTH), aligned(a), aligned(b)
    operands = a, checked_scale(a_scale, a), b, checked_scale(b_scale, b)
    instruction, sums, rows = INSTRUCTIONS[a.dtype]
    blocks, output = output_arguments(out, n, rows, epilogue, vector)
    variant = {"INSTRUCTION": instruction, "SUM": sums, "BM": rows, "OUT": out.dtype, "EPILOGUE": epilogue.name}
    kernel = cuda_launcher.kernel(SOURCE, "warp_gemm_kernel", THREADS, STAGES * (rows + COLUMNS) * DEPTH, **variant)
    kernel.launch(a.device, blocks, *operands, *output, k)
