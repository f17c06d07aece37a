"""RAM under ComfyUI's rules."""

import comfy.model_management
import torch
from torch import Tensor

from ...engine.memory.ram import Ram

SHARE = 0.25  # of all RAM: what a prefix cache may hold, and what must be free for a spare copy of the weights


def cache_budget() -> float:
    return SHARE * comfy.model_management.get_total_memory(torch.device("cpu"))  # newer hosts know a container's limit


def available_ram() -> float:
    return comfy.model_management.get_free_memory(torch.device("cpu")) - 2**30


class HostRam(Ram):
    def pin(self, buffer: Tensor, device: torch.device) -> bool:
        """The host's own function counts what it pins, but does not stop at its limit."""
        host, size = comfy.model_management, buffer.nbytes
        if not host.ensure_pin_budget(size):
            return False
        host.ensure_pin_registerable(size)
        return host.TOTAL_PINNED_MEMORY + size <= host.MAX_PINNED_MEMORY and host.pin_memory(buffer)

    def unpin(self, buffer: Tensor) -> None:
        comfy.model_management.unpin_memory(buffer)

    def is_plentiful(self) -> bool:
        return available_ram() > cache_budget()
