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
# With the rows of a tile. FP8 adds its products outside the tensor core, which leaves registers for half as many.
INSTRUCTIONS = {torch.int8: ("Int8", 128), torch.float8_e4m3fn: ("Fp8", 64)}
COLUMNS, DEPTH, STAGES, THREADS = 256, 64, 4, 256


def row_scaled_gemm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, out: Tensor, epilogue: Epilogue, vector: Vector = None
) -> None:
    (m, n, k), a, b = checked_sizes(a, b, out, epilogue, DEPTH), aligned(a), aligned(b)
    require_aligned("out", out)
    if m > 1 and out.stride(0) % 8:
        raise ValueError(f"the rows of out must be a multiple of 8 values apart, not {out.stride(0)}")
    if n % (multiple := 2 * SWIGLU_GROUP if epilogue is Epilogue.SWIGLU else 8):
        raise ValueError(f"b needs a multiple of {multiple} rows, not {n}")
    operands = a, checked_scale(a_scale, a), b, checked_scale(b_scale, b), checked_vector(vector, out, epilogue)
    instruction, rows = INSTRUCTIONS[a.dtype]
    variant = {"INSTRUCTION": instruction, "BM": rows, "OUT": out.dtype, "EPILOGUE": epilogue.name}
    kernel = cuda_launcher.kernel(SOURCE, "warp_gemm_kernel", THREADS, STAGES * (rows + COLUMNS) * DEPTH, **variant)
    blocks = min(-(-m // rows) * -(-n // COLUMNS), multiprocessors(a.device))
    kernel.launch(a.device, blocks, *operands, out, c_longlong(out.stride(0)), m, n, k)
