"""NVFP4: E2M1 codes under an e4m3 scale for each 16. As in the files, the even column is a byte's high nibble."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .nibbles import pack, unpack

BLOCK = 16
LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
LARGEST_SCALE_BYTE = 0x7E  # 448


def scale_bytes(scales: Tensor) -> Tensor:
    """The nearest, but never zero."""
    return scales.clamp(2**-9, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def scales_of(stored: Tensor) -> Tensor:
    return stored.view(torch.float8_e4m3fn).float()


def steps_at(sizes: Tensor) -> Tensor:
    """From the level at or below each size to the next."""
    return (sizes.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_min(1).mul_(0.5)


def nearest_levels(sizes: Tensor) -> Tensor:
    steps = steps_at(sizes := sizes.clamp_max(6))
    return sizes.div_(steps).round_().mul_(steps)


def best_scales(blocks: Tensor, candidates: Iterable[Tensor]) -> Tensor:
    """Of candidate bytes [N, K / 16, 1], those under which `blocks` [N, K / 16, 16] err least; the first of equals."""
    sizes, best = blocks.abs(), None
    for candidate in candidates:
        scales = scales_of(candidate)
        error = nearest_levels(sizes / scales).mul_(scales).sub_(sizes).square_().sum(2, keepdim=True)
        best = (candidate.where(error < best[1], best[0]), error.minimum(best[1])) if best else (candidate, error)
    assert best
    return best[0]


def pack_levels(levels: Tensor, signs: Tensor) -> Tensor:
    """Sizes [N, K / 16, 16] that are all among the levels, with the signs of another tensor -> uint8 [N, K / 2]."""
    codes = torch.minimum(2 * levels, (levels + 2).minimum(levels / 2 + 4)) + 8 * signs.signbit()
    return pack(codes.unflatten(2, (-1, 2)).flip(3).flatten(1))


def encode(blocks: Tensor, scales: Tensor) -> Tensor:
    return pack_levels(nearest_levels(blocks.abs() / scales_of(scales)), blocks)


def decode(packed: Tensor, scales: Tensor) -> Tensor:
    """With unswizzled scale bytes [N, K / 16] -> fp32 [N, K]."""
    codes = unpack(packed).unflatten(1, (-1, 2)).flip(2).flatten(1).int()
    values = torch.tensor([*LEVELS, *(-level for level in LEVELS)], dtype=torch.float32, device=packed.device)[codes]
    return (values.unflatten(1, (-1, BLOCK)) * scales_of(scales)[..., None]).flatten(1)
