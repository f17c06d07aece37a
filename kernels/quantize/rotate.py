"""Launches `rotate.cu`."""

from ctypes import c_longlong
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ..common import cuda_launcher
from ..common.cuda_launcher import aligned
from ..common.hadamard import GROUP, convrot_factor

SOURCE = Path(__file__).with_suffix(".cu")
GROUPS_A_WARP, MOST_WARPS = 4, 16  # H100, a 1024² step: 3.2 ms, and 3.4 with 2 or 8 groups


@cache
def row_kernel(
    source: Path, name: str, dtype: torch.dtype, width: int, modulated: bool, **more: object
) -> cuda_launcher.Kernel:
    """One that includes `row.cuh`. It has four reductions' floats of shared memory, and one for each group."""
    warps = min(-(-width // (GROUP * GROUPS_A_WARP)), MOST_WARPS)
    shared_bytes = 4 * (4 * warps + width // GROUP)
    return cuda_launcher.kernel(
        source, name, 32 * warps, shared_bytes, IN=dtype, WIDTH=width, MODULATED=modulated, **more
    )


def rotation_kernel(dtype: torch.dtype, width: int, modulated: bool, file_order: bool) -> cuda_launcher.Kernel:
    return row_kernel(SOURCE, "rotate_quantize_kernel", dtype, width, modulated, FILE_ORDER=file_order)


def row_arguments(x: Tensor, modulation: Tensor | None, eps: float) -> tuple:
    """The first of such a kernel's."""
    if x.shape[1] % GROUP:
        raise ValueError(f"x needs rows of a multiple of {GROUP}: got {tuple(x.shape)}")
    x, modulation = aligned(x), None if modulation is None else aligned(modulation.view(x.shape[1]), x.dtype)
    return x, c_longlong(x.stride(0)), modulation, float(eps), convrot_factor(x.device, torch.bfloat16)


def rotate_quantize(
    x: Tensor, modulation: Tensor | None, eps: float, file_order: bool = False
) -> tuple[Tensor, Tensor]:
    m, k = x.shape
    codes, scale = x.new_empty(m, k, dtype=torch.int8), x.new_empty(m, dtype=torch.float32)
    kernel = rotation_kernel(x.dtype, k, modulation is not None, file_order)
    kernel.launch(x.device, m, *row_arguments(x, modulation, eps), codes, scale)
    return codes, scale
