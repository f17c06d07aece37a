"""Parts that are used one after another, of which as many stay on the device as a budget holds."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from itertools import accumulate
from typing import Any

import torch

from ...kernels.common.tensors import Tensors, unpacked
from .ram import CpuCopy, Ram
from .streaming import SLOTS, streamed

SHORT_OF_VRAM = (
    "QuickDiT is short of VRAM, so it copies part of the model or of the prompt cache from RAM on every step. "
    "The picture is the same, but it may take longer."
)
PAGEABLE = "Page-locked RAM is used up, so QuickDiT's copies to the GPU are slower. Close other programs to free some."


class OffloadedBlocks:
    """Running out of memory in any method loses nothing."""

    def __init__(self, sizes: Sequence[int], device: torch.device, ram: Ram) -> None:
        self.device, self.ram, self._sizes = device, ram, sizes
        # Any number of the first lie evenly among the rest, whose copies their compute can then hide.
        self._order = sorted(range(len(sizes)), key=lambda index: f"{index:016b}"[::-1])
        self._staying: set[int] = set()
        self._on_device: dict[int, Tensors] = {}
        self._in_ram: dict[int, CpuCopy] = {}
        self.version = 0  # counts changes of their values

    def __len__(self) -> int:
        return len(self._sizes)

    @property
    def nbytes(self) -> int:
        return sum(self._sizes)

    @property
    def planned_bytes(self) -> int:
        """What will be on the device once every part is there."""
        return sum(self._sizes[index] for index in self._staying)

    @property
    def resident_bytes(self) -> int:
        return sum(self._sizes[index] for index in self._on_device)

    @property
    def streamed_bytes(self) -> int:
        return self.nbytes - self.planned_bytes

    @property
    def slots_if_streamed(self) -> int:
        return SLOTS * max(self._sizes, default=0)

    @property
    def slot_bytes(self) -> int:
        """What streaming takes on the device, during a pass."""
        return self.slots_if_streamed if self.streamed_bytes else 0

    @property
    def is_pageable(self) -> bool:
        """Whether some part streams from RAM that is not page-locked."""
        return any(
            not cpu_copy.is_page_locked for index, cpu_copy in self._in_ram.items() if index not in self._staying
        )

    @property
    def absent(self) -> list[int]:
        return [index for index in range(len(self)) if index not in self._on_device and index not in self._in_ram]

    def notices(self, streams_by_choice: bool = False) -> list[str]:
        """Without figures, so that the weights' and each prefix's are one."""
        short = self.streamed_bytes and not streams_by_choice
        return [SHORT_OF_VRAM] * bool(short) + [PAGEABLE] * (self.is_pageable and self.device.type == "cuda")

    def put(self, index: int, record: Tensors) -> None:
        if index in self._staying:
            self._on_device[index] = record
        else:
            self._in_ram[index] = CpuCopy(record, self.device, self.ram)

    def discard(self, index: int) -> None:
        self._on_device.pop(index, None)
        self._in_ram.pop(index, None)

    def fetch(self, index: int) -> Any:
        if index in self._on_device:
            return self._on_device[index]
        return unpacked(self._in_ram[index].placeholder, self._in_ram[index].buffer.to(self.device))

    def in_order(self, first: int = 0) -> AbstractContextManager[Iterator[Any]]:
        """Each part holds until the next is asked for. Between two, a hook may have had parts moved."""

        def parts(index: int) -> Generator[Any, None, None]:
            while index < len(self):
                placed = set(self._on_device)
                cpu_copies = [None if i in placed else self._in_ram[i] for i in range(index, len(self))]
                with streamed(cpu_copies, self.device) as arriving:
                    while index < len(self) and placed == self._on_device.keys():
                        yield next(arriving) or self._on_device[index]
                        index += 1

        return closing(parts(first))

    def _count_within(self, budget: float) -> int:
        if budget < self.nbytes:
            budget -= self.slots_if_streamed
        return sum(total <= budget for total in accumulate(self._sizes[index] for index in self._order))

    def would_gain(self, budget: float) -> bool:
        """Whether more parts would stay than are on the device now."""
        return self._count_within(budget) > len(self._on_device)

    def fit(self, budget: float) -> None:
        """`budget` is for the parts that stay, and for the slots through which the others stream."""
        count = self._count_within(budget)
        for index in reversed(self._order[count:]):
            if index in self._on_device and index not in self._in_ram:
                self._in_ram[index] = CpuCopy(self._on_device[index], self.device, self.ram)
            self._on_device.pop(index, None)
            self._staying.discard(index)
        for index in self._order[:count]:
            if index in self._in_ram and index not in self._on_device:
                self._on_device[index] = self.fetch(index)
                if not self._keeps_spare(self._in_ram[index]):
                    del self._in_ram[index]
            self._staying.add(index)

    def _keeps_spare(self, cpu_copy: CpuCopy) -> bool:
        """Whether a part that is on the device keeps its copy in RAM."""
        return False

    def review_ram(self) -> None:
        """Gives up spare copies that RAM no longer has room for, and tries again to page-lock what streams."""
        for index, cpu_copy in list(self._in_ram.items()):
            if index in self._on_device and not self._keeps_spare(cpu_copy):
                del self._in_ram[index]
        for index in self._in_ram.keys() - self._staying:
            self._in_ram[index].try_to_page_lock(self.device, self.ram)

    def move_to(self, device: torch.device) -> None:
        if device != self.device:
            self.fit(0)
            self.device = device
