"""What `load` returns."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...kernels.gpu import usable_bytes
from ..log import logger
from .attention import Attending
from .denoiser import Denoiser, RowPrefix
from .inputs import Prompt, check_batch, check_shape, split_prompts, split_sigmas
from .prefix_cache import PrefixCache


def _needs_of(rows: Sequence[RowPrefix]) -> tuple[int, int]:
    """A step's tokens, and the bytes of its prefixes' slots."""
    return math.prod(rows[0].target), max(row.key_segments.slot_bytes for row in rows)


@dataclass(frozen=True, repr=False, eq=False)
class Prefix:
    """Opaque to callers. Dropping it frees its memory."""

    _rows: list[RowPrefix]
    _owner: Denoiser


class Model:
    """Each batch row runs alone, so its result does not depend on what it was batched with."""

    def __init__(self, denoiser: Denoiser) -> None:
        self._denoiser, self._attending = denoiser, Attending(denoiser.selection.attention)
        self._planned_for: object = None
        self._told: set[str] = set()
        self._streams_by_choice = False

    def __repr__(self) -> str:
        return f"<{self._denoiser.describe(self._attending.kind)}>"

    def _spare_bytes(self, tokens: int) -> float:
        """Of VRAM, once a pass over that many tokens has what it needs."""
        denoiser = self._denoiser
        if self._streams_by_choice:
            return -math.inf
        return usable_bytes(denoiser.device) - denoiser.working_bytes(tokens, self._attending.kind)

    def _room_for_prefixes(self, tokens: int) -> float:
        return self._spare_bytes(tokens) - self._denoiser.weights.slot_bytes

    def _fit_weights(self, tokens: int, prefix_slots: int) -> None:
        """They come before the prefix, which every batch row has its own of."""
        weights = self._denoiser.weights
        if weights.would_gain(budget := weights.resident_bytes + self._spare_bytes(tokens) - prefix_slots):
            torch.cuda.empty_cache()  # or those that come back would leave gaps in what another model has freed
        weights.fit(budget)

    def _keep_short_prefixes(self, rows: Iterable[RowPrefix], tokens: int) -> None:
        """Streamed beside weights, they would wait behind those long copies and hold up every block."""
        weights, prefixes = self._denoiser.weights, {row.key_segments for row in rows}
        missing = sum(prefix.streamed_bytes for prefix in prefixes)
        if missing and sum(prefix.nbytes for prefix in prefixes) <= weights.slot_bytes:
            weights.fit(weights.resident_bytes + self._spare_bytes(tokens) - missing)
            if self._room_for_prefixes(tokens) >= missing:
                for prefix in prefixes:
                    prefix.fit(math.inf)

    def prefill(
        self,
        context: Tensor,
        target: Sequence[int],
        references: Sequence[Tensor] = (),
        slots: Sequence[int] = (),
        mask: Tensor | None = None,
    ) -> Prefix:
        """Runs the text and the references, once for all steps. What VRAM cannot hold is streamed from RAM.

        context: [B, T, C], from the text encoder.
        target: the (h, w) of the latents that will be stepped.
        references: up to 16 latents [B or 1, 64, h, w], of any sizes.
        slots: the text index before which each reference goes. Those without one go after the text.
        mask: [B, T], true where a token counts.
        """
        check_batch(len(context) if isinstance(context, Tensor) and context.ndim else 0)
        prompts = split_prompts(self._denoiser.config, context, target, references, slots, mask)
        return self._prefix_for(prompts, PrefixCache(self._denoiser))

    def _prefix_for(self, prompts: Sequence[Prompt], cache: PrefixCache, in_use: Iterable[RowPrefix] = ()) -> Prefix:
        weights, longest = self._denoiser.weights, max(prompts, key=lambda prompt: prompt.tokens)
        tokens = max(longest.tokens, math.prod(longest.target))
        self._fit_weights(tokens, self._denoiser.empty_prefix(longest, self._attending.kind).slots_if_streamed)
        room = partial(self._room_for_prefixes, tokens)
        rows = [cache.prefix_for(prompt, self._attending, room, lambda: None) for prompt in prompts]
        self._keep_short_prefixes([*rows, *in_use], tokens)
        self._planned_for = _needs_of(rows)
        placed = weights, *(row.key_segments for row in rows)
        for notice in (notice for blocks in placed for notice in blocks.notices(self._streams_by_choice)):
            if notice not in self._told:
                self._told.add(notice)
                logger.warning(notice)
        return Prefix(rows, self._denoiser)

    def step(self, prefix: Prefix, latent: Tensor, sigma: Tensor | float) -> Tensor:
        """latent [B, 64, h, w] at noise levels sigma [B] -> its velocity, on the model's device and in its dtype."""
        if not isinstance(prefix, Prefix) or prefix._owner is not self._denoiser:
            raise ValueError("prefix must come from this model's prefill")
        rows = prefix._rows
        expected = [len(rows), self._denoiser.config.channels, *rows[0].target]
        check_shape("latent", latent, expected, ". Its batch and size must be those given to prefill")
        if self._planned_for != (needs := _needs_of(rows)):  # another prefix was made since
            self._fit_weights(*needs)
            self._keep_short_prefixes(rows, needs[0])
            self._planned_for = _needs_of(rows)
        batch = zip(rows, latent, split_sigmas(sigma, len(rows)), strict=True)
        return torch.stack([self._denoiser.step(*row, self._attending, lambda: None) for row in batch])
