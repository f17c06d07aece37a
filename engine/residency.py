"""Where each part of the weights is: on the compute device, in RAM and copied over for each use, or yet unread."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Protocol

import torch

from .layers import Edit
from .progress import OnProgress, unreported

RAM = torch.device("cpu")


class Source(Protocol):
    def part_of(self, layer: str) -> int: ...

    def part_sizes(self) -> list[int]: ...

    def workspace_bytes(self, edited: bool) -> int: ...

    def build(
        self, parts: Sequence[int], edits: Mapping[str, Edit], device: torch.device
    ) -> Iterator[tuple[int, Any]]: ...


class Residency:
    """A part is either built with the current edits or absent, so a failure or an interrupt leaves nothing stale."""

    def __init__(self, source: Source, device: torch.device) -> None:
        self.device, self._source = device, source
        self._sizes = source.part_sizes()
        self._parts: dict[int, Any] = {}
        self._edits: Mapping[str, Edit] = {}
        self._resident = 0  # that many leading parts belong on the device

    @property
    def nbytes(self) -> int:
        return sum(self._sizes)

    @property
    def planned_bytes(self) -> int:
        """What will be on the device once every part is built."""
        return sum(self._sizes[: self._resident])

    @property
    def resident_bytes(self) -> int:
        return sum(part.nbytes for index, part in self._parts.items() if index < self._resident)

    @property
    def largest_part_bytes(self) -> int:
        return max(self._sizes)

    @property
    def is_complete(self) -> bool:
        return len(self._parts) == len(self._sizes)

    @property
    def workspace_bytes(self) -> int:
        """What `complete` needs on the device besides the parts themselves."""
        return self._source.workspace_bytes(bool(self._edits))

    def fetch(self, index: int) -> Any:
        return self._parts[index] if index < self._resident else self._parts[index].to(self.device)

    def set_edits(self, edits: Mapping[str, Edit]) -> None:
        """Drops the parts that these edits change, for `complete` to build again."""
        for layer in edits.keys() | self._edits.keys():
            if edits.get(layer) != self._edits.get(layer):
                self._parts.pop(self._source.part_of(layer), None)
        self._edits = edits

    def complete(self, on_progress: OnProgress = unreported) -> None:
        if self.is_complete:
            return
        absent = [index for index in range(len(self._sizes)) if index not in self._parts]
        parts: Any = self._source.build(absent, self._edits, self.device)
        with closing(parts), torch.no_grad():
            for done, (index, part) in enumerate(parts, 1):
                self._parts[index] = part if index < self._resident else part.to(RAM)
                del part
                on_progress(done, len(absent))

    def fit(self, budget: float) -> None:
        """Keeps as many parts on the device as `budget` bytes hold. Running out of memory midway loses nothing."""
        while self._resident and self.planned_bytes > budget:
            self._move(self._resident - 1, RAM)
            self._resident -= 1
        while self._resident < len(self._sizes) and self.planned_bytes + self._sizes[self._resident] <= budget:
            self._move(self._resident, self.device)
            self._resident += 1

    def _move(self, index: int, device: torch.device) -> None:
        if index in self._parts:
            self._parts[index] = self._parts[index].to(device)

    def move_to(self, device: torch.device) -> None:
        if device != self.device:
            self.fit(0)
            self.device = device
