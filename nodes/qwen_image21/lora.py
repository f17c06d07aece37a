"""ComfyUI's weight patches as edits that the engine merges, by ComfyUI's own maths."""

from collections.abc import Mapping, Sequence
from typing import Any

import comfy.lora
import torch
from comfy.weight_adapter import WeightAdapterBase
from torch import Tensor

from ...engine.log import some
from ...engine.qwen_image21.config import Config, halves_of
from ..common.complaints import complaints
from ..common.lora_checks import PREFIX, is_setting, misfit_error, name_of

SUFFIX = ".weight"

Patch = tuple[float, Any, float, Any, Any]  # strength, adapter or difference, the model's strength, offset, function


def onto_fused_mlp(key: Any, config: Config) -> Any:
    """A patch's key, a name or (name, offset, ...), with half of the MLP's input restated as rows of `gate_up`.

    So the patches of one weight stay in one list, in order, however their LoRAs spell it.
    """
    name, offset, *rest = (key, None) if isinstance(key, str) else key
    fused = f"{name.removesuffix(SUFFIX).rpartition('.')[0]}.gate_up"
    if ".img_mlp." not in name or name.removesuffix(SUFFIX) not in halves_of(fused):
        return key
    axis, start, rows = offset or (0, 0, config.hidden)
    if axis:
        raise ValueError(f"QuickDiT cannot patch a range of columns of {name}")
    half = halves_of(fused).index(name.removesuffix(SUFFIX))
    return (fused + SUFFIX, (0, half * config.hidden + start, rows), *rest)


def checked_patches(patches: dict[Any, Any], model: Any) -> tuple[list[Any], dict[Any, Any]]:
    """The keys that are this model's, and their patches as the engine takes them."""
    names = {key: name_of(key) for key, patch in patches.items() if not is_setting(patch)}
    known = model.state_dict()
    if unknown := [name for name in names.values() if name.startswith(PREFIX) and name not in known]:
        raise ValueError(f"QuickDiT cannot patch {some(unknown)}: the model has no such weights")
    ours = [key for key, name in names.items() if name in known]  # the rest are the text encoder's
    restated = {onto_fused_mlp(key, model.denoiser.config): patches[key] for key in ours}
    if len(restated) < len(ours):
        raise ValueError("This LoRA changes one layer twice, under two names. Use another version of it.")
    return ours + [key for key in patches if key not in names], restated  # the loader's attention outranks a hint


def edits_of(patches: Mapping[str, Sequence[Patch]], config: Config) -> dict[str, "Merge"]:
    layers = {PREFIX + layer + SUFFIX: layer for layer in config.sources()}
    if unknown := patches.keys() - layers.keys():
        raise ValueError(f"QuickDiT cannot patch {some(sorted(unknown))}: the model has no such weights")
    effective = {key: [patch for patch in listed if not _is_switched_off(patch)] for key, listed in patches.items()}
    return {layers[key]: Merge(key, listed) for key, listed in effective.items() if listed}


def _is_switched_off(patch: Patch) -> bool:
    """Merging nothing would still round a quantized file's weights again."""
    strength, data, model_strength = patch[:3]
    return strength == 0 and model_strength == 1 and (isinstance(data, WeightAdapterBase) or data[0] == "diff")


class Merge:
    """One weight's patches. It keeps them alive, so comparing them by identity is safe."""

    def __init__(self, key: str, patches: Sequence[Patch]) -> None:
        self._key, self._patches = key, list(patches)

    def _signature(self) -> list[tuple[object, ...]]:
        return [(strength, id(data), *rest) for strength, data, *rest in self._patches]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Merge) and self._signature() == other._signature()

    def __call__(self, weight: Tensor) -> Tensor:
        with complaints() as problems:
            merged = comfy.lora.calculate_weight(self._patches, weight, self._key)
        if merged.shape != weight.shape:
            problems.append(f"it makes the shape {list(merged.shape)} out of {list(weight.shape)}")
        elif not torch.stack(torch.aminmax(merged)).isfinite().all():
            problems.append("the result holds NaN or infinity")
        if not problems:
            return merged
        raise misfit_error(self._key, problems[0])
