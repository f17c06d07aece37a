"""Where text and images sit in the sequence, and the rotary positions that follow from it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

AXES = (16, 56, 56)  # a head's channels for sequence position, row and column
THETA = 10000.0

Size = tuple[int, int]  # rows and columns of a latent


class Segment(NamedTuple):
    """Consecutive tokens of the prefix: causal text, or one reference, which sees all of itself."""

    positions: Tensor  # [n, 3]
    text: Tensor | None = None  # [n] indices into the context
    reference: int | None = None


def image_positions(start: int, size: Size, target: Size) -> Tensor:
    """[h * w, 3]. ComfyUI, unlike diffusers, shifts an image of the other parity half a token to centre it."""
    first = torch.tensor([start], dtype=torch.float32, device="cpu")
    indices = (torch.arange(n, dtype=first.dtype, device=first.device) - (n - n // 2) for n in size)
    return torch.cartesian_prod(first, *(i + (len(i) % 2 - t % 2) / 2 for i, t in zip(indices, target, strict=True)))


def lay_out(
    mask: Tensor, sizes: Sequence[Size], slots: Sequence[int], target: Size, shifts: bool = True
) -> tuple[list[Segment], Tensor]:
    """The prefix's segments and the target's positions, for a text `mask` [T] on the CPU.

    Masked text is left out, since nothing attends to it, but it still advances the position.
    """
    segments, position, text_start = [], 0, 0
    for index, slot in enumerate([*slots, len(mask)]):
        kept = mask[text_start:slot].nonzero().flatten()
        if len(kept):
            segments.append(Segment((position + kept).float()[:, None].expand(-1, 3), text=text_start + kept))
        position, text_start = position + slot - text_start, slot
        if index < len(sizes):
            positions = image_positions(position, sizes[index], target if shifts else sizes[index])
            segments.append(Segment(positions, reference=index))
            position += max(sizes[index])
    return segments, image_positions(position, target, target)


def rope_table(positions: Tensor, device: torch.device) -> Tensor:
    """[S, 3] -> fp32 [S, D / 2, 2]: the cosine and sine for each pair of channels."""
    positions = positions.to(device)
    frequencies = [
        (THETA ** -(torch.arange(0, n, 2, dtype=torch.float64, device="cpu") / n)).float().to(device) for n in AXES
    ]
    angles = torch.cat([positions[:, axis, None] * frequency for axis, frequency in enumerate(frequencies)], dim=1)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def as_matrices(rope: Tensor) -> Tensor:
    """[B, N, D / 2, 2] -> stock's `pe`, [B, N, 1, D / 2, 2, 2]."""
    cos, sin = rope.unbind(-1)
    return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))[:, :, None]
