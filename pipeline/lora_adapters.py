"""diffusers' calls for LoRAs, and the state behind them. Every LoRA is merged, whether or not it is called fused."""

import math
from collections.abc import Mapping, Sequence
from itertools import count
from numbers import Real
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ..engine.qwen_image21.denoiser import Denoiser
from .lora import Lora, read_lora
from .refusals import refuse


def checked_strength(value: Any) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        refuse(f"the LoRA scale {value!r}", "Give one number for each LoRA.")
    return float(value)


class Adapters(nn.Module, BaseTunerLayer):
    """A pipeline lists the active LoRAs, and unfuses them, by looking for a layer of PEFT's class."""

    lora_A: Mapping[str, Any] = {}  # none is on a device, so `set_lora_device` has nothing to move

    def __init__(self) -> None:
        super().__init__()
        self.loaded: dict[str, Lora] = {}
        self.strengths: dict[str, float] = {}
        self.active: list[str] = []
        self.fused: dict[str, tuple[Lora, float]] = {}
        self.permanent: list[tuple[Lora, float]] = []  # fused, and then unloaded
        self.enabled = True

    @property
    def active_adapters(self) -> list[str]:
        return list(self.active)

    @property
    def merged_adapters(self) -> list[str]:
        return list(self.fused)

    def unmerge(self) -> None:
        self.fused = {}

    def known(self, names: str | Sequence[str]) -> list[str]:
        names = [names] if isinstance(names, str) else list(names)
        if unknown := [name for name in names if name not in self.loaded]:
            raise ValueError(f"QuickDiT has no LoRA named {unknown[0]!r}. It has {list(self.loaded)}.")
        return list(dict.fromkeys(names))

    def in_effect(self, scale: float) -> list[tuple[Lora, float]]:
        """`scale` is a call's own, which does not reach those that are fused."""
        loose = [name for name in self.active if self.enabled and name not in self.fused]
        return [*self.permanent, *self.fused.values(), *((self.loaded[x], self.strengths[x] * scale) for x in loose)]


class TakesLoras:
    """What a pipeline's LoRA methods call on its transformer."""

    _adapters: Adapters
    _denoiser: Denoiser

    @property
    def peft_config(self) -> dict[str, None]:
        return dict.fromkeys(self._adapters.loaded)

    def load_lora_adapter(
        self,
        tensors: Mapping[str, Tensor],
        adapter_name: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        hotswap: bool = False,
        network_alphas: Mapping[str, float] | None = None,
        low_cpu_mem_usage: bool = False,
        _pipeline: object = None,
    ) -> None:
        if not isinstance(tensors, Mapping) or network_alphas:
            refuse("load_lora_adapter with a path or network_alphas", "Use the pipeline's load_lora_weights.")
        adapters = self._adapters
        defaults = (f"default_{number}" for number in count(len(adapters.loaded)))
        name = adapter_name or next(name for name in defaults if name not in adapters.loaded)
        if hotswap:
            adapters.known(name)
        elif name in adapters.loaded:
            raise ValueError(f"QuickDiT already has a LoRA named {name!r}. Choose another adapter_name.")
        adapters.loaded[name], adapters.strengths[name] = read_lora(tensors, metadata, self._denoiser.config), 1.0
        if not hotswap:
            adapters.active = [name]  # as in PEFT, only the newest is active

    def set_adapters(self, adapter_names: str | Sequence[str], weights: Any = None) -> None:
        names = self._adapters.known(adapter_names)
        listed = weights if isinstance(weights, list) else [weights] * len(names)
        strengths = [1.0 if weight is None else checked_strength(weight) for weight in listed]
        self._adapters.strengths |= dict(zip(names, strengths, strict=True))
        self._adapters.active = names

    def fuse_lora(
        self, lora_scale: float = 1.0, safe_fusing: bool = False, adapter_names: Sequence[str] | None = None
    ) -> None:
        adapters, scale = self._adapters, checked_strength(lora_scale)
        for name in adapters.known(adapters.active if adapter_names is None else adapter_names):
            if name not in adapters.fused:
                adapters.strengths[name] *= scale
                adapters.fused[name] = adapters.loaded[name], adapters.strengths[name]

    def unfuse_lora(self) -> None:
        self._adapters.unmerge()

    def enable_lora(self) -> None:
        self._adapters.enabled = True

    def disable_lora(self) -> None:
        self._adapters.enabled = False
        self._adapters.unmerge()

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        adapters = self._adapters
        for name in adapters.known(adapter_names):
            del adapters.loaded[name], adapters.strengths[name]
            if name in adapters.fused:
                adapters.permanent.append(adapters.fused.pop(name))
        adapters.active = [name for name in adapters.active if name in adapters.loaded]

    def unload_lora(self) -> None:
        self.delete_adapters(list(self._adapters.loaded))
        self.enable_lora()
