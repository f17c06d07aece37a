"""MXFP8's scales, which are bare exponents (E8M0), and the order in which cuBLAS and stock's files keep them."""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 32  # values that share an exponent
NOT_FINITE = 255


def exponents_of(peaks: Tensor) -> Tensor:
    """fp32 -> uint8: ceil(log2(peak / 448)) + 127, and at least 0. From the bits, as a logarithm would round."""
    exponents = (((peaks.view(torch.int32) + 0x1FFFFF) >> 23) - 8).clamp_min(0)  # 448 is 1.75 * 2^8
    return exponents.where(peaks.isfinite(), NOT_FINITE).to(torch.uint8)


def powers_of(exponents: Tensor) -> Tensor:
    """2^(exponent - 127) in fp32. As in comfy-kitchen, 0 gives 0; `NOT_FINITE` gives infinity."""
    return (exponents.int() << 23).view(torch.float32)


def swizzled_shape(rows: int, columns: int, block: int = BLOCK) -> tuple[int, int]:
    """Of the scales of [rows, columns] values."""
    return rows + -rows % 128, 4 * -(-columns // (4 * block))


def swizzle(scales: Tensor) -> Tensor:
    """Bytes [N, blocks] -> flat, in zero-padded tiles of 128 x 4."""
    padding = 0, -scales.shape[1] % 4, 0, -scales.shape[0] % 128
    padded = F.pad(scales, padding) if any(padding) else scales
    return padded.reshape(padded.shape[0] // 128, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def unswizzle(swizzled: Tensor, rows: slice, blocks: int) -> Tensor:
    """Bytes [rows, blocks], of any scales that `swizzle` wrote."""
    across, first = -(-blocks // 4), rows.start // 128
    tiles = swizzled.view(torch.uint8).reshape(-1, across, 32, 4, 4)[first : -(-rows.stop // 128)]
    scales = tiles.permute(0, 3, 2, 1, 4).reshape(-1, 4 * across)
    return scales[rows.start - 128 * first : rows.stop - 128 * first, :blocks].contiguous()
