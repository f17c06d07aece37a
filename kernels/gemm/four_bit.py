"""Launches `four_bit.cu` and `down.cu`, whose sizes these are."""

from pathlib import Path

from torch import Tensor

from ..common import cuda_launcher
from ..common.cuda_launcher import aligned
from ..common.four_bit import RANK, TILE_ROWS, Branch, FourBitRows
from ..common.hadamard import GROUP
from . import Epilogue, Vector, checked_scale, checked_sizes
from .warp import COLUMNS, DEPTH, THREADS, output_arguments

SOURCE, DOWN = (Path(__file__).with_name(name) for name in ("four_bit.cu", "down.cu"))
# Stages, and the bytes of scales in each. Four of NVFP4's would not fit an RTX card's 99 KB.
INT4, NVFP4 = (4, 4 * TILE_ROWS), (3, 8 * (TILE_ROWS + COLUMNS))
DOWN_ROWS, DOWN_STAGES, DOWN_THREADS = 32, 4, 128


def add_branch_(rows: FourBitRows, x: Tensor, x_scale: Tensor, branch: Branch) -> None:
    """From the same rows as rotated INT8."""
    (m, k), down = x.shape, aligned(branch.down)
    if down.shape != (RANK, k) or down.dtype != x.dtype or not down.is_contiguous():
        raise ValueError(f"the branch must be dense int8 {(RANK, k)}, not {down.dtype} {tuple(down.shape)}")
    kernel = cuda_launcher.kernel(DOWN, "down_gemm_kernel", DOWN_THREADS, DOWN_STAGES * (DOWN_ROWS + RANK) * DEPTH)
    operands = x, x_scale, down, checked_scale(branch.scale, down[:1])
    kernel.launch(x.device, -(-m // DOWN_ROWS), *operands, rows.codes, rows.factors, m, k)


def _launch(
    a: FourBitRows, b: Tensor, b_scale: Tensor, b_blocks: Tensor | None, out: Tensor, epilogue: Epilogue, vector: Vector
) -> None:
    (_, n, row_bytes), is_nvfp4 = checked_sizes(a.codes, b, out, epilogue, GROUP // 2), b_blocks is not None
    if (a.blocks is not None) != is_nvfp4:
        raise ValueError("both operands must be INT4, or both NVFP4")
    if b_blocks is not None and b_blocks.shape != ((n + -n % TILE_ROWS) * (row_bytes - RANK) // 8,):
        raise ValueError(f"{b_blocks.numel():,} swizzled scales do not fit a weight {tuple(b.shape)}")
    stages, scale_bytes = NVFP4 if is_nvfp4 else INT4
    shared_bytes = stages * ((TILE_ROWS + COLUMNS) * DEPTH + scale_bytes)
    variant = {"NVFP4": is_nvfp4, "STAGES": stages, "OUT": out.dtype, "EPILOGUE": epilogue.name}
    kernel = cuda_launcher.kernel(SOURCE, "four_bit_gemm_kernel", THREADS, shared_bytes, **variant)
    weight = aligned(b), checked_scale(b_scale, b), None if b_blocks is None else aligned(b_blocks)
    blocks, output = output_arguments(out, n, TILE_ROWS, epilogue, vector)
    sizes = row_bytes, 0 if a.has_branch else RANK, a.factors.stride(0)
    kernel.launch(b.device, blocks, a.codes, a.factors, a.factors[-1], a.blocks, *weight, *output, *sizes)


def int4_gemm(
    a: FourBitRows, b: Tensor, b_scale: Tensor, out: Tensor, epilogue: Epilogue, vector: Vector = None
) -> None:
    _launch(a, b, b_scale, None, out, epilogue, vector)


def nvfp4_gemm(
    a: FourBitRows, b: Tensor, b_scale: Tensor, b_blocks: Tensor, out: Tensor, epilogue: Epilogue, vector: Vector = None
) -> None:
    _launch(a, b, b_scale, b_blocks, out, epilogue, vector)
