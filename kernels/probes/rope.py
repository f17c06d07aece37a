"""The question for the RMS norm and RoPE."""

import torch
from torch import Tensor

from ..rope import NormRope
from .answers import Answer, Check, Operations

TOKENS, HEADS = 37, 3
QUARTER_TURNS = ((1.0, 0.0), (0.0, 1.0), (-1.0, 0.0), (0.0, -1.0))  # cosine and sine


def known_norm_rope(tokens: int, head_dim: int) -> NormRope:
    """Weights of 1, 2 and 3, and angles that are multiples of 90 degrees, so that nothing is rounded."""
    turns = (torch.arange(tokens)[:, None] + torch.arange(head_dim // 2) // 3) % 4
    return NormRope((1 + torch.arange(head_dim) % 3).float(), torch.tensor(QUARTER_TURNS).float()[turns], 0.0)


def turned(x: Tensor, norm_rope: NormRope, direction: int) -> Tensor:
    """x [S, H, D], with each pair of channels as a complex number."""
    angles = torch.complex(norm_rope.table[..., 0], direction * norm_rope.table[..., 1])
    return torch.view_as_real(torch.view_as_complex(x.float().unflatten(2, (-1, 2))) * angles[:, None]).flatten(2)


def placed_on(device: torch.device, dtype: torch.dtype, norm_rope: NormRope) -> NormRope:
    return NormRope(norm_rope.weight.to(device, dtype), norm_rope.table.to(device), norm_rope.eps)


def answers(ops: Operations, device: torch.device, check: Check) -> list[Answer]:
    norm_rope = known_norm_rope(TOKENS, check.width)
    pairs = torch.tensor([1, 7]).repeat(TOKENS, HEADS, check.width // 2)
    sizes = (1 + torch.arange(TOKENS * HEADS) % 5).view(TOKENS, HEADS, 1)
    signs = 1 - 2 * (torch.arange(HEADS)[:, None] % 2)
    ops.norm_rope_(x := (pairs * signs * sizes).to(device, check.dtype), placed_on(device, check.dtype, norm_rope))
    expected = turned(pairs * signs * norm_rope.weight / 5, norm_rope, 1)
    return [Answer("pairs of 1 and 7, whose RMS is 5", x.cpu().float(), expected, {})]
