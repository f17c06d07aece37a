"""Draws with the demo model outside ComfyUI, as its Euler sampler and `simple` schedule would."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from ..engine.qwen_image21.config import SHIFT
from ..engine.qwen_image21.model import Model
from . import PICTURE_SIDE, codec, prompts


def schedule(steps: int) -> list[float]:
    """Noise levels from 1 down to 0."""
    return [math.exp(SHIFT) / (math.exp(SHIFT) + step / (steps - step)) for step in range(steps)] + [0.0]


def draw(
    model: Model,
    request: prompts.Request,
    reference: Tensor | None,
    seed: int,
    steps: int,
    on_step: Callable[[], object] = lambda: None,
) -> Tensor:
    """`reference` and the result are RGBA [side, side, 4], from 0 to 1."""
    side = PICTURE_SIDE // codec.PATCH
    references = [] if reference is None else [codec.encode(reference[None])]
    prefix = model.prefill(prompts.encode(request), (side, side), references)
    latent = torch.randn(1, codec.CHANNELS, side, side, generator=torch.Generator().manual_seed(seed))
    for sigma, following in pairwise(schedule(steps)):
        latent += (following - sigma) * model.step(prefix, latent, sigma).to("cpu", torch.float32)
        on_step()
    return codec.decode(latent)[0]
