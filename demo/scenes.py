"""Generates the demo's training pictures and their captions."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import PICTURE_SIDE, codec, prompts

RGBA = {
    "red": (0.9, 0.1, 0.1, 1),
    "green": (0.1, 0.7, 0.2, 1),
    "blue": (0.1, 0.3, 0.95, 1),
    "yellow": (1, 0.9, 0.1, 1),
    "orange": (1, 0.5, 0.05, 1),
    "purple": (0.6, 0.15, 0.75, 1),
    "white": (1, 1, 1, 1),
    "black": (0, 0, 0, 1),
    "grey": (0.5, 0.5, 0.5, 1),
    "transparent": (1, 1, 1, 0),
}
RADIUS, RADIUS_SPREAD, LARGEST_OFFSET = 0.29, 0.04, 0.1  # as shares of the picture's side


class Batch(NamedTuple):
    context: Tensor  # [B, 3, C]
    reference: Tensor | None  # [B, 64, h, w]
    target: Tensor  # [B, 64, h, w]
    noise: Tensor  # [B, 64, h, w]


def render(choices: Tensor, centre: Tensor, radius: Tensor) -> Tensor:
    """choices [B, 3], centre [B, 2] from the middle, and radius [B] -> anti-aliased RGBA [B, side, side, 4]."""
    device = choices.device
    axis = (torch.arange(PICTURE_SIDE, device=device) + 0.5) / PICTURE_SIDE - 0.5
    x, y = torch.broadcast_tensors((axis - centre[:, 0, None, None]).abs(), axis[:, None] - centre[:, 1, None, None])
    r, far, near = radius[:, None, None], torch.maximum(x, y.abs()), torch.minimum(x, y.abs())
    outside = {
        "circle": torch.hypot(x, y) - r,
        "square": far - 0.9 * r,
        "triangle": torch.maximum((2 * x - y - r) / 5**0.5, y - r),
        "cross": torch.maximum(far - r, near - r / 3),
    }
    distance = torch.stack([outside[shape] for shape in prompts.SHAPES])[choices[:, 1], torch.arange(len(choices))]
    cover = (0.5 - distance * PICTURE_SIDE).clamp(0, 1)[..., None]
    ink = torch.tensor([RGBA[name] for name in prompts.COLOURS], device=device)[choices[:, 0], None, None]
    paper = torch.tensor([RGBA[name] for name in prompts.BACKGROUNDS], device=device)[choices[:, 2], None, None]
    return torch.lerp(paper, ink, cover)


def _placement_in(noise: Tensor) -> Tensor:
    """[B, 3], uniform from -1 to 1: how much of a checkerboard, which no picture has, is in each colour's noise.

    Placing the shape by its noise gives each noise one right picture. A model trained this briefly on independent
    pairs averages over places, and draws ragged outlines.
    """
    colours = F.pixel_shuffle(noise, codec.PATCH)[:, :3]
    signs = 1.0 - 2 * (torch.arange(PICTURE_SIDE, device=noise.device) % 2)
    return torch.erf(signs @ colours @ signs / PICTURE_SIDE / 2**0.5)


def random_batch(size: int, edit: bool, device: torch.device) -> Batch:
    """A caption leaves some things unsaid. In an edit those stay as in the reference, as do place and size."""

    def random_choices() -> Tensor:
        return torch.stack([torch.randint(len(words), (size,), device=device) for words in prompts.CHOICES], dim=1)

    noise = torch.randn(size, codec.CHANNELS, *[PICTURE_SIDE // codec.PATCH] * 2, device=device)
    placement = 2 * torch.rand(size, 3, device=device) - 1 if edit else _placement_in(noise)
    spread = 1 if edit else 0.5  # a reference is the user's, and may be anywhere
    centre = spread * LARGEST_OFFSET * placement[:, :2]
    radius = RADIUS + spread * RADIUS_SPREAD * placement[:, 2]
    choices, said = random_choices(), torch.rand(size, 3, device=device) < (0.4 if edit else 0.85)
    reference = codec.encode(render(torch.where(said, random_choices(), choices), centre, radius)) if edit else None
    target = codec.encode(render(choices, centre, radius))
    return Batch(prompts.embed(torch.where(said, choices, -1)), reference, target, noise)
