"""Which weights stay on the compute device. The others wait in RAM and are copied over for each use."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

RAM = torch.device("cpu")


class Movable(Protocol):
    @property
    def nbytes(self) -> int: ...

    def to(self, device: torch.device) -> Any: ...


class Residency:
    def __init__(self, parts: Sequence[Movable], device: torch.device, resident: bool) -> None:
        self.device = device
        self._parts = list(parts)
        self._resident = len(parts) if resident else 0  # that many leading parts are on the device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts)

    @property
    def resident_bytes(self) -> int:
        return sum(part.nbytes for part in self._parts[: self._resident])

    @property
    def largest_part_bytes(self) -> int:
        return max(part.nbytes for part in self._parts)

    def fetch(self, index: int) -> Any:
        return self._parts[index] if index < self._resident else self._parts[index].to(self.device)

    def fit(self, budget: float) -> None:
        """Keeps as many parts on the device as `budget` bytes hold. Running out of memory midway loses nothing."""
        while self._resident and self.resident_bytes > budget:
            self._parts[self._resident - 1] = self._parts[self._resident - 1].to(RAM)
            self._resident -= 1
        while self._resident < len(self._parts) and self.resident_bytes + self._parts[self._resident].nbytes <= budget:
            self._parts[self._resident] = self._parts[self._resident].to(self.device)
            self._resident += 1

    def move_to(self, device: torch.device) -> None:
        if device != self.device:
            self.fit(0)
            self.device = device
