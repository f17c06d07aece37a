"""Two 4-bit codes a byte, the even column in the low nibble."""

import torch
from torch import Tensor

CODEBOOK_GROUP = 16  # codes that share a step in stock's W4A8
CODEBOOK_ROWS = 64  # consecutive rows that share a codebook in the kernels' layout


def pack(codes: Tensor) -> Tensor:
    """Whole numbers [N, K], from 0 to 15 or from -8 to 7 -> uint8 [N, K / 2]."""
    nibbles = codes.to(torch.int8).view(torch.uint8) & 15
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def unpack(packed: Tensor, bits: int = 4) -> Tensor:
    """Bytes [N, B] -> uint8 [N, B * 8 / bits], the lowest bits of each byte first."""
    packed, mask = packed.view(torch.uint8), (1 << bits) - 1
    return torch.stack([packed >> shift & mask for shift in range(0, 8, bits)], 2).flatten(1)


def unpack_signed(packed: Tensor) -> Tensor:
    """Two's complement codes -> int8 [N, K]."""
    return (unpack(packed).view(torch.int8) ^ 8) - 8
