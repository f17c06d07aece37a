"""Launches `rotate.cu`."""

from ctypes import c_longlong
from pathlib import Path

import torch
from torch import Tensor

from ..common import cuda_launcher
from ..common.cuda_launcher import aligned
from ..common.hadamard import GROUP, convrot_factor

SOURCE = Path(__file__).with_suffix(".cu")
GROUPS_A_WARP, MOST_WARPS = 4, 16  # H100, a 1024² step: 3.2 ms, and 3.4 with 2 or 8 groups


def rotation_kernel(dtype: torch.dtype, width: int, modulated: bool, file_order: bool) -> cuda_launcher.Kernel:
    warps = min(-(-width // (GROUP * GROUPS_A_WARP)), MOST_WARPS)
    definitions = {"IN": dtype, "WIDTH": width, "MODULATED": modulated, "FILE_ORDER": file_order}
    return cuda_launcher.kernel(SOURCE, "rotate_quantize_kernel", 32 * warps, 3 * 4 * warps, **definitions)


def rotate_quantize(
    x: Tensor, modulation: Tensor | None, eps: float, file_order: bool = False
) -> tuple[Tensor, Tensor]:
    (rows, width), x = x.shape, aligned(x)
    if width % GROUP:
        raise ValueError(f"x needs rows of a multiple of {GROUP}: got {tuple(x.shape)}")
    if modulation is not None:
        modulation = aligned(modulation.view(width), x.dtype)
    codes, scale = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(rows, dtype=torch.float32)
    factor = convrot_factor(x.device, torch.bfloat16)
    kernel = rotation_kernel(x.dtype, width, modulation is not None, file_order)
    kernel.launch(x.device, rows, x, c_longlong(x.stride(0)), modulation, float(eps), factor, codes, scale)
    return codes, scale
