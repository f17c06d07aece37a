"""Records that wait in RAM, pinned where that is allowed: the GPU then fetches them several times as fast."""

import weakref
from contextlib import suppress

import torch
from torch import Tensor

from ...kernels.common.tensors import Tensors, outline_of, pack_into, packed_bytes

PORTABLE = 1  # pinned for every GPU


class Ram:
    """The rules without a host. Not torch's pinned allocator, which rounds up to a power of two and never frees."""

    def pin(self, buffer: Tensor, device: torch.device) -> bool:
        """False if the system refuses, as Windows does past half of its RAM."""
        if refused := int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, PORTABLE)):
            with suppress(RuntimeError):  # CUDA reports the error once more, at the next launch
                torch.ones(1, device=device).neg_()
        return not refused

    def unpin(self, buffer: Tensor) -> None:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr()))

    def is_plentiful(self) -> bool:
        """Whether what goes back to the GPU may keep its place here, so that it can leave again for free."""
        return False


def _unpin(ram: Ram, buffer: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)  # a copy may still be reading it
    ram.unpin(buffer)


class Parcel:
    """A record from `device` in one buffer, so that one copy brings it back."""

    def __init__(self, record: Tensors, device: torch.device, ram: Ram) -> None:
        self.outline, self.buffer = outline_of(record), torch.empty(packed_bytes(record), dtype=torch.uint8)
        self.is_pinned = False
        self.try_to_pin(device, ram)
        pack_into(self.buffer, record)

    def try_to_pin(self, device: torch.device, ram: Ram) -> None:
        if not self.is_pinned and device.type == "cuda" and ram.pin(self.buffer, device):
            self.is_pinned = True
            weakref.finalize(self, _unpin, ram, self.buffer, device).atexit = False
