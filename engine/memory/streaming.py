"""Brings CPU copies to the device just before their use, on a stream of their own, while earlier parts compute."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from ...kernels.common.tensors import Tensors, unpacked
from .ram import CpuCopy

SLOTS = 2  # one in use and one filling


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Prefetcher:
    def __init__(self, cpu_copies: Sequence[CpuCopy], device: torch.device) -> None:
        size = max((cpu_copy.buffer.nbytes for cpu_copy in cpu_copies), default=0)
        self._slots = [torch.empty(size, dtype=torch.uint8, device=device) for _ in cpu_copies[:SLOTS]]
        self._cpu_copies, self._arrivals = cpu_copies, list[torch.cuda.Event]()
        overlaps = device.type == "cuda" and cpu_copies
        self._streams = (torch.cuda.current_stream(device), _copy_stream(device)) if overlaps else None

    def send(self, index: int) -> None:
        """The copy starts once all that is queued so far, and so the slot's last use, is done."""
        if index >= len(self._cpu_copies):
            return
        source = self._cpu_copies[index].buffer
        target = self._slots[index % SLOTS][: len(source)]
        if self._streams is None:
            target.copy_(source)
            return
        compute, copies = self._streams
        copies.wait_stream(compute)
        with torch.cuda.stream(copies):
            target.copy_(source, non_blocking=True)
        self._arrivals.append(copies.record_event())

    def receive(self, index: int) -> Tensors:
        if self._streams:
            self._streams[0].wait_event(self._arrivals[index])
        return unpacked(self._cpu_copies[index].placeholder, self._slots[index % SLOTS])

    def stop(self) -> None:
        """After an interrupt, copies may still be on their way into slots that are about to be freed."""
        if self._streams:
            self._streams[0].wait_stream(self._streams[1])
        self._slots = []


@contextmanager
def streamed(parts: Sequence[CpuCopy | None], device: torch.device) -> Iterator[Iterator[Any]]:
    """Each part as a record on the device, which holds until the next is asked for. None stays None."""
    prefetcher = _Prefetcher([part for part in parts if part], device)

    def records() -> Iterator[Tensors | None]:
        index = 0
        for part in parts:
            if part:
                yield prefetcher.receive(index)
                prefetcher.send(index + SLOTS)
                index += 1
            else:
                yield None

    try:
        for index in range(SLOTS):
            prefetcher.send(index)
        yield records()
    finally:
        prefetcher.stop()
