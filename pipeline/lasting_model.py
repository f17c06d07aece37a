"""The engine's model over many jobs: it keeps prefixes, merges LoRAs, and shares the GPU with other models."""

import weakref
from collections.abc import Mapping, Sequence

import torch

from ..engine.files.layer_reader import Edit
from ..engine.memory.ram import Ram
from ..engine.qwen_image21.denoiser import Denoiser, RowPrefix
from ..engine.qwen_image21.inputs import Prompt
from ..engine.qwen_image21.model import Model, Prefix
from ..engine.qwen_image21.prefix_cache import PrefixCache

CACHE_BYTES = 6 << 30  # in VRAM and RAM together. It holds a CFG pair with two 1024² references in 8 bits
HEADROOM = 8 << 30  # bytes of VRAM that idle prefixes leave free, for the text encoder and the VAE


class _KeepingRam(Ram):
    def is_plentiful(self) -> bool:
        """Weights that left the GPU once will leave after every job, and page-locking them anew takes seconds."""
        return True


class LastingModel(Model):
    def __init__(self, denoiser: Denoiser) -> None:
        super().__init__(denoiser)
        denoiser.weights.ram, denoiser.rounds_sigma_twice = _KeepingRam(), False
        self.cache = PrefixCache(denoiser, CACHE_BYTES)
        self._held: weakref.WeakSet[Prefix] = weakref.WeakSet()  # by running jobs, even if the cache dropped them
        self._most_needed = 0, 0  # by any prompt of this job, so that the two of CFG do not move weights to and fro

    def prefix_for(self, prompts: Sequence[Prompt]) -> Prefix:
        """It looks anew at how much VRAM is free."""
        self.cache.next_step()
        self._held.add(prefix := self._prefix_for(prompts, self.cache, self._held_rows()))
        return prefix

    def _held_rows(self) -> list[RowPrefix]:
        return [row for prefix in self._held for row in prefix._rows]

    def set_edits(self, edits: Mapping[str, Edit]) -> None:
        """The next pass merges them."""
        self._denoiser.weights.set_edits(edits)
        self.cache.drop_stale()
        self._planned_for = None

    def stream_everything(self, wanted: bool) -> None:
        if wanted != self._streams_by_choice:
            self._streams_by_choice, self._planned_for = wanted, None

    def _fit_weights(self, tokens: int, prefix_slots: int) -> None:
        weights = self._denoiser.weights
        tokens, prefix_slots = max(tokens, self._most_needed[0]), max(prefix_slots, self._most_needed[1])
        self._most_needed = tokens, prefix_slots
        self.cache.fit(self.cache.resident_bytes + self._room_for_prefixes(tokens))
        if weights.absent:
            super()._fit_weights(0, weights.workspace_bytes)
            weights.complete(self._denoiser.ops)
        super()._fit_weights(tokens, prefix_slots)
        weights.review_ram()

    def end_job(self) -> None:
        self._most_needed, self._planned_for = (0, 0), None
        self.cache.end_job()
        self.cache.fit(self.cache.resident_bytes + self._spare_bytes(0) - HEADROOM)

    def free_vram(self) -> None:
        """Everything waits in RAM as it is, until the next pass."""
        self._planned_for = None
        self._denoiser.weights.fit(0)
        self.cache.end_job()
        self.cache.fit(0)
        for row in self._held_rows():
            row.key_segments.fit(0)
        torch.cuda.empty_cache()

    def move_to(self, device: torch.device) -> None:
        self._denoiser.move_to(device)
        self.cache.drop_stale()
        self._planned_for = None
