"""What `load` returns."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .prefix_cache import PrefixCache
from .qwen_image21.denoiser import Denoiser, RowPrefix
from .qwen_image21.inputs import check_shape, split_prompts, split_sigmas


def _carry_on() -> None:
    pass


@dataclass(frozen=True, repr=False, eq=False)
class Prefix:
    """Opaque to callers. Dropping it frees its memory."""

    _rows: list[RowPrefix]
    _owner: Denoiser


class Model:
    """Each batch row runs alone, so its result does not depend on what it was batched with."""

    def __init__(self, denoiser: Denoiser) -> None:
        self._denoiser = denoiser

    def __repr__(self) -> str:
        return f"<{self._denoiser.describe()}>"

    def prefill(
        self,
        context: Tensor,
        target: Sequence[int],
        references: Sequence[Tensor] = (),
        slots: Sequence[int] = (),
        mask: Tensor | None = None,
    ) -> Prefix:
        """Runs the text and the references, once for all steps.

        context: [B, T, C], from the text encoder.
        target: the (h, w) of the latents that will be stepped.
        references: up to 16 latents [B or 1, 64, h, w], of any sizes.
        slots: the text index before which each reference goes. Those without one go after the text.
        mask: [B, T], true where a token counts.
        """
        prompts = split_prompts(self._denoiser.config, context, target, references, slots, mask)
        cache = PrefixCache(self._denoiser)
        return Prefix([cache.prefix_for(prompt, _carry_on) for prompt in prompts], self._denoiser)

    def step(self, prefix: Prefix, latent: Tensor, sigma: Tensor | float) -> Tensor:
        """latent [B, 64, h, w] at noise levels sigma [B] -> its velocity, on the model's device and in its dtype."""
        if not isinstance(prefix, Prefix) or prefix._owner is not self._denoiser:
            raise ValueError("prefix must come from this model's prefill")
        rows = prefix._rows
        expected = [len(rows), self._denoiser.config.channels, *rows[0].target]
        check_shape("latent", latent, expected, ". Its batch and size must be those given to prefill")
        batch = zip(rows, latent, split_sigmas(sigma, len(rows)), strict=True)
        return torch.stack([self._denoiser.step(*row, _carry_on) for row in batch])
