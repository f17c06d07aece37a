"""Finds a prompt's prefix again by the prompt's content, never by its shape or address."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..memory.offloading import OffloadedBlocks
from .attention import Attending
from .denoiser import Denoiser, OnBlock, RowPrefix
from .inputs import Prompt
from .layout import Size

MOST_ENTRIES = 16  # each is compared with a new prompt

Room = Callable[[], float]  # how many more bytes of VRAM the cache may take now; negative if it has too many


@dataclass(eq=False)
class Entry:
    signature: object  # of its prompt, and of the attention and the calls that made it
    content: bytes
    key_segments: OffloadedBlocks
    lasting: bool
    last_step: int
    # Only while a job uses it:
    content_on_device: Tensor | None = None
    ropes: dict[Size, Tensor] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return self.key_segments.nbytes + len(self.content)


def _in_ram(content: Tensor) -> bytes:
    return content.cpu().numpy().tobytes()


class PrefixCache:
    """It keeps at most `budget` bytes, in VRAM and RAM together. Only what a running job needs may exceed that."""

    def __init__(self, denoiser: Denoiser, budget: float = math.inf) -> None:
        self._denoiser, self.budget, self.prefills = denoiser, budget, 0
        self._entries: list[Entry] = []  # the least recently used first
        self._step, self._made_from = 0, self._weights()

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries)

    @property
    def resident_bytes(self) -> int:
        return sum(entry.key_segments.resident_bytes for entry in self._entries)

    def _weights(self) -> object:
        return self._denoiser.weights.version, self._denoiser.device

    def _maker(self, attending: Attending) -> object:
        """Calls count by their layers' names, since a node may put its hooks on anew for each step."""
        return attending.identity, frozenset(self._denoiser.layers.calls)

    def drop_stale(self) -> None:
        if self._made_from != self._weights():
            self._entries, self._made_from = [], self._weights()

    def find(self, prompt: Prompt, attending: Attending) -> Entry | None:
        """Even within a job the content is compared, since a wrapper may change it from step to step."""
        self.drop_stale()
        signature, content = prompt.content()
        entries = [entry for entry in reversed(self._entries) if entry.signature == (signature, self._maker(attending))]
        for entry in entries:
            if entry.content_on_device is not None and torch.equal(entry.content_on_device.to(content), content):
                return entry
        in_ram = entries and _in_ram(content)
        return next((entry for entry in entries if entry.content == in_ram), None)

    def prefill(self, prompt: Prompt, attending: Attending, room: Room, on_block: OnBlock) -> Entry:
        key_segments = self._denoiser.empty_prefix(prompt, attending.kind)
        signature, content = prompt.content()
        lasting = attending.owner is None and not self._denoiser.layers.calls  # we cannot tell when theirs change
        entry = Entry((signature, self._maker(attending)), _in_ram(content), key_segments, lasting, self._step)
        self._trim(self.budget - entry.nbytes, MOST_ENTRIES - 1)
        self._place(entry, room)
        self._denoiser.prefill(prompt, attending, key_segments, on_block)
        self._entries.append(entry)  # only now, so that a fault leaves no part of it
        self.prefills += 1
        entry.content_on_device = content
        return entry

    def use(self, entry: Entry, prompt: Prompt, room: Room) -> RowPrefix:
        """A job's first use of an entry brings it back to VRAM."""
        self._entries.remove(entry)
        self._entries.append(entry)
        entry.last_step = self._step
        if entry.content_on_device is None:
            self._place(entry, room)
            entry.content_on_device = prompt.content()[1]
        if prompt.target not in entry.ropes:
            entry.ropes[prompt.target] = self._denoiser.target_rope(prompt)
        return RowPrefix(entry.key_segments, prompt.target, entry.ropes[prompt.target])

    def prefix_for(self, prompt: Prompt, attending: Attending, room: Room, on_block: OnBlock) -> RowPrefix:
        return self.use(self.find(prompt, attending) or self.prefill(prompt, attending, room, on_block), prompt, room)

    def _place(self, entry: Entry, room: Room) -> None:
        """It comes before all others, but leaves the slots that those in use will stream through."""
        budget, others = self.resident_bytes + room(), [other for other in self._entries if other is not entry]
        if budget < sum(other.key_segments.nbytes for other in [entry, *others] if self._is_in_use(other)):
            budget -= max(
                (other.key_segments.slots_if_streamed for other in others if self._is_in_use(other)), default=0
            )
        self._shrink(others, budget - entry.key_segments.nbytes)
        entry.key_segments.fit(budget)
        entry.key_segments.review_ram()

    def fit(self, budget: float) -> None:
        """Moves to RAM what `budget` bytes of VRAM cannot hold, the least recently used first."""
        if self.resident_bytes > max(budget, 0):
            self._shrink(self._entries, budget)
            for entry in self._entries:
                entry.content_on_device = None  # so that a running job places them again

    @staticmethod
    def _shrink(entries: list[Entry], budget: float) -> None:
        for entry in reversed(entries):
            if entry.key_segments.resident_bytes > budget:
                entry.key_segments.fit(budget)
            budget -= entry.key_segments.resident_bytes

    def _is_in_use(self, entry: Entry) -> bool:
        return entry.last_step >= self._step - 1

    def _trim(self, budget: float, count: int) -> None:
        """Spares those in use, or two prompts could push each other out on every step."""
        for entry in [entry for entry in self._entries if not self._is_in_use(entry)]:
            if self.nbytes > budget or len(self._entries) > count:
                self._entries.remove(entry)

    def drop_passing(self) -> None:
        """Those that other nodes' code took part in."""
        self._entries = [entry for entry in self._entries if entry.lasting]

    def drop_idle(self) -> None:
        self._trim(0, 0)

    def next_step(self) -> None:
        self._step += 1

    def end_job(self) -> None:
        self._step += 2
        self.drop_passing()
        self._entries = [entry for entry in self._entries if entry.nbytes <= self.budget]
        self._trim(self.budget, MOST_ENTRIES)
        for entry in self._entries:
            entry.content_on_device, entry.ropes = None, {}

    def clear(self) -> None:
        self._entries = []
