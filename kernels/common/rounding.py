"""Symmetric INT8 rounding in torch, as the kernels do it."""

import torch
from torch import Tensor

SMALLEST_PEAK = 1e-30  # keeps a row of zeros from dividing by zero


def round_to_int8(x: Tensor, dims: int | tuple[int, ...] = -1) -> tuple[Tensor, Tensor]:
    """Codes, and one fp32 scale for each slice along `dims`. A NaN or infinity survives in its scale."""
    peak = x.abs().amax(dims, keepdim=True)
    codes = (x * (127 / peak.clamp_min(SMALLEST_PEAK))).round().to(torch.int8)
    return codes, (peak / 127).squeeze(dims)
