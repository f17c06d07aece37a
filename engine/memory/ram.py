"""Records that wait in RAM, page-locked where allowed: the GPU then fetches them several times as fast."""

import weakref
from contextlib import suppress

import torch
from torch import Tensor

from ...kernels.common.tensors import Tensors, pack_into, packed_bytes, placeholder_of

PORTABLE = 1  # page-locked for every GPU


class Ram:
    """The rules outside ComfyUI. Not torch's own allocator, which rounds up to a power of two and never frees."""

    def page_lock(self, buffer: Tensor, device: torch.device) -> bool:
        """False if the system refuses, as Windows does past half of its RAM."""
        if refused := int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, PORTABLE)):
            with suppress(RuntimeError):  # CUDA reports the error once more, at the next launch
                torch.ones(1, device=device).neg_()
        return not refused

    def unlock(self, buffer: Tensor) -> None:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr()))

    def is_plentiful(self) -> bool:
        """Whether what goes back to the GPU may keep its place here, so that it can leave again for free."""
        return False


def _unlock(ram: Ram, buffer: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)  # a copy may still be reading it
    ram.unlock(buffer)


class CpuCopy:
    """A record from `device` in one buffer, so that one copy brings it back."""

    def __init__(self, record: Tensors, device: torch.device, ram: Ram) -> None:
        self.placeholder, self.buffer = (
            placeholder_of(record),
            torch.empty(packed_bytes(record), dtype=torch.uint8, device="cpu"),
        )
        self.is_page_locked = False
        self.try_to_page_lock(device, ram)
        pack_into(self.buffer, record)

    def try_to_page_lock(self, device: torch.device, ram: Ram) -> None:
        if not self.is_page_locked and device.type == "cuda" and ram.page_lock(self.buffer, device):
            self.is_page_locked = True
            weakref.finalize(self, _unlock, ram, self.buffer, device).atexit = False
