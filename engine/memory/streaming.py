"""Brings parcels to the device just before their turn, on a stream of their own, while earlier parts compute."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from ...kernels.common.tensors import Tensors, unpacked
from .ram import Parcel

SLOTS = 2  # one in use and one filling


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Conveyor:
    def __init__(self, parcels: Sequence[Parcel], device: torch.device) -> None:
        size = max((parcel.buffer.nbytes for parcel in parcels), default=0)
        self._slots = [torch.empty(size, dtype=torch.uint8, device=device) for _ in parcels[:SLOTS]]
        self._parcels, self._arrivals = parcels, list[torch.cuda.Event]()
        overlaps = device.type == "cuda" and parcels
        self._streams = (torch.cuda.current_stream(device), _copy_stream(device)) if overlaps else None

    def send(self, turn: int) -> None:
        """The copy starts once all that is queued so far, and so the slot's last use, is done."""
        if turn >= len(self._parcels):
            return
        source = self._parcels[turn].buffer
        target = self._slots[turn % SLOTS][: len(source)]
        if self._streams is None:
            target.copy_(source)
            return
        compute, copies = self._streams
        copies.wait_stream(compute)
        with torch.cuda.stream(copies):
            target.copy_(source, non_blocking=True)
        self._arrivals.append(copies.record_event())

    def receive(self, turn: int) -> Tensors:
        if self._streams:
            self._streams[0].wait_event(self._arrivals[turn])
        return unpacked(self._parcels[turn].outline, self._slots[turn % SLOTS])

    def stop(self) -> None:
        """After an interrupt, copies may still be on their way into slots that are about to be freed."""
        if self._streams:
            self._streams[0].wait_stream(self._streams[1])
        self._slots = []


@contextmanager
def streamed(parts: Sequence[Tensors | Parcel], device: torch.device) -> Iterator[Iterator[Any]]:
    """Each part as a record on the device, which holds until the next is asked for."""
    conveyor = _Conveyor([part for part in parts if isinstance(part, Parcel)], device)

    def records() -> Iterator[Tensors]:
        turn = 0
        for part in parts:
            if isinstance(part, Parcel):
                yield conveyor.receive(turn)
                conveyor.send(turn + SLOTS)
                turn += 1
            else:
                yield part

    try:
        for turn in range(SLOTS):
            conveyor.send(turn)
        yield records()
    finally:
        conveyor.stop()
