"""RAM under ComfyUI's rules."""

import comfy.model_management
import torch
from torch import Tensor

from ...engine.memory.ram import Ram

SHARE = 0.25  # of all RAM: what a prefix cache may hold, and what must be free for a spare copy of the weights


def cache_budget() -> float:
    return SHARE * comfy.model_management.get_total_memory(torch.device("cpu"))  # a newer one knows a container's limit


def available_ram() -> float:
    return comfy.model_management.get_free_memory(torch.device("cpu")) - 2**30


class ComfyUIRam(Ram):
    def page_lock(self, buffer: Tensor, device: torch.device) -> bool:
        """ComfyUI's own function counts what it page-locks, but does not stop at its limit."""
        management, size = comfy.model_management, buffer.nbytes
        if not management.ensure_pin_budget(size):
            return False
        management.ensure_pin_registerable(size)
        return management.TOTAL_PINNED_MEMORY + size <= management.MAX_PINNED_MEMORY and management.pin_memory(buffer)

    def unlock(self, buffer: Tensor) -> None:
        comfy.model_management.unpin_memory(buffer)

    def is_plentiful(self) -> bool:
        return available_ram() > cache_budget()
