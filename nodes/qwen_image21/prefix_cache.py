"""The prefix cache in ComfyUI: where the Cache node wants it, how much VRAM it may take, and when it is dropped."""

import math
import weakref
from functools import wraps
from typing import Any

import comfy.model_management

from ...engine.qwen_image21.attention import Attending
from ...engine.qwen_image21.denoiser import Denoiser, RowPrefix
from ...engine.qwen_image21.inputs import Prompt
from ...engine.qwen_image21.prefix_cache import PrefixCache
from ..common.messages import warn
from .memory import available_ram, cache_budget

OPTION = "qwen_image21_cache"
DEVICES = ("auto", "gpu", "cpu", "off")
_caches: weakref.WeakSet[PrefixCache] = weakref.WeakSet()


def drop_caches_on_free() -> None:
    """`/free` tells a model nothing that an eviction would not, and tells an evicted one nothing at all."""
    unload = comfy.model_management.unload_all_models

    @wraps(unload)
    def drop_and_unload(*args: Any, **kwargs: Any) -> Any:
        for cache in _caches:
            cache.clear()
        return unload(*args, **kwargs)

    comfy.model_management.unload_all_models = drop_and_unload


def cache_device(transformer_options: dict[str, Any], attention: str) -> str:
    options = transformer_options.get(OPTION, {})
    if (device := options.get("device", "auto")) not in DEVICES:
        raise ValueError(f"QuickDiT does not know the Qwen Image 2.1 Cache node's device {device!r}")
    dtype, stored_as = options.get("dtype", "default"), "int8" if attention == "8bit" else "float"
    if device != "off" and dtype not in ("default", stored_as):
        warn(f"QuickDiT ignores the Cache node's dtype {dtype}, and keeps the prompt cache in {stored_as}.")
    return device


class ComfyUICache(PrefixCache):
    def __init__(self, denoiser: Denoiser) -> None:
        super().__init__(denoiser, cache_budget())
        _caches.add(self)

    def end_job(self) -> None:
        super().end_job()
        if available_ram() < 0:
            self.drop_idle()

    def _room(self, prompt: Prompt, attention: str, device_option: str) -> float:
        management, denoiser = comfy.model_management, self._denoiser
        if device_option == "cpu" or management.vram_state == management.VRAMState.NO_VRAM:
            return -math.inf
        working = denoiser.working_bytes(max(prompt.tokens, math.prod(prompt.target)), attention)
        return (
            management.get_free_memory(denoiser.device)
            - management.extra_reserved_memory()
            - working
            - denoiser.weights.slot_bytes
        )

    def prefix_within_ram(self, prompt: Prompt, attending: Attending, device_option: str) -> RowPrefix | None:
        """None if VRAM and RAM together could not hold it."""

        def room() -> float:
            return self._room(prompt, attending.kind, device_option)

        def fits(nbytes: int) -> bool:
            return nbytes <= max(room(), 0) + max(available_ram(), 0)

        if not (found := self.find(prompt, attending)):
            needed = sum(self._denoiser.key_segment_sizes(prompt.tokens, attending.kind))
            if not fits(needed):
                self.drop_idle()
                if not fits(needed):
                    return None
        on_block = comfy.model_management.throw_exception_if_processing_interrupted
        return self.use(found or self.prefill(prompt, attending, room, on_block), prompt, room)
