"""The weights, each part of which is on the device, in RAM, or yet to be read with its LoRAs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Protocol

import torch

from ...kernels.gpu import running_on
from ...kernels.operations import Operations
from ..files.layer_reader import Edit
from ..log import OnProgress, unreported
from .offloading import OffloadedBlocks
from .ram import CpuCopy, Ram


class Source(Protocol):
    def part_of(self, layer: str) -> int: ...

    def part_sizes(self) -> list[int]: ...

    def workspace_bytes(self, edited: bool) -> int: ...

    def build(
        self, parts: Sequence[int], edits: Mapping[str, Edit], ops: Operations, device: torch.device
    ) -> Iterator[tuple[int, Any]]: ...


class OffloadedWeights(OffloadedBlocks):
    """A part is either built with the current edits or absent, so a failure or an interrupt leaves nothing stale."""

    def __init__(self, source: Source, device: torch.device, ram: Ram) -> None:
        super().__init__(source.part_sizes(), device, ram)
        self._source = source
        self._edits: Mapping[str, Edit] = {}

    @property
    def workspace_bytes(self) -> int:
        """What `complete` needs on the device besides the parts themselves."""
        return self._source.workspace_bytes(bool(self._edits))

    def _keeps_spare(self, cpu_copy: CpuCopy) -> bool:
        return cpu_copy.is_page_locked and self.ram.is_plentiful()

    def set_edits(self, edits: Mapping[str, Edit]) -> None:
        """Drops the parts that these edits change, for `complete` to build again."""
        for layer in edits.keys() | self._edits.keys():
            if edits.get(layer) != self._edits.get(layer):
                self.discard(self._source.part_of(layer))
                self.version += 1
        self._edits = edits

    def complete(self, ops: Operations, on_progress: OnProgress = unreported) -> None:
        if not (absent := self.absent):
            return
        parts: Any = self._source.build(absent, self._edits, ops, self.device)
        with closing(parts), running_on(self.device):
            for done, (index, part) in enumerate(parts, 1):
                self.put(index, part)
                del part
                on_progress(done, len(absent))
