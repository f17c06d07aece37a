"""Checks every LoRA that is meant for one of our models, on the node that loads it.

A model never hears of a LoRA's keys that name no layer, nor of a bypass LoRA that has no others. So this wraps the two
functions of ComfyUI that merged, bypass and hook LoRAs all go through. Other models' LoRAs pass as they are.
"""

import logging
import os
import re
from collections.abc import Iterable
from functools import wraps
from typing import Any

import comfy.lora
import comfy.sd
import comfy.utils
import torch
from comfy.patcher_extension import CallbacksMP
from torch import Tensor

from ...engine.families import QWEN_IMAGE_21, Family
from ...engine.log import some
from ...engine.qwen_image21.denoiser import Denoiser
from .complaints import complaints
from .lora_alpha import warn_of_unread_alpha
from .messages import warn

PREFIX = "diffusion_model."
FAMILY = "quickdit_family"  # an attribute of a model whose module is ComfyUI's
_NOT_LOADED, _BYPASS = "lora key not loaded: ", "bypass_lora"
_PART_NOT_LOADED = re.compile(r"NOT LOADED: \('([^']+)'")
OLDER_WIDTH = 3072
# How an error about shapes gives away a weight of that model: by its width, or by its number of elements.
OLDER_SIZES = {OLDER_WIDTH * other for other in (1, 64, 256, 3072, 6144, 12288)}
_TEXT_ENCODER = ("lora_te", "text_encoder")
_stock_key_map, _stock_load_lora = comfy.lora.model_lora_keys_unet, comfy.lora.load_lora
_stock_load_bypass = comfy.sd.load_bypass_lora_for_models


class _OurKeyMap(dict[str, Any]):
    """It tells `load_lora` whose keys these are."""

    def __init__(self, keys: dict[str, Any], model: Any, family: Family) -> None:
        super().__init__(keys)
        self.model, self.family = model, family


def name_of(key: Any) -> str:
    """A patch's key is a weight's name, or (name, offset, ...)."""
    return key if isinstance(key, str) else key[0]


def is_setting(patch: Any) -> bool:
    """A newer ComfyUI passes a LoRA's attention hints as patches."""
    return isinstance(patch, tuple) and isinstance(patch[0], str) and patch[0] == "config"


def _copy_out_of_file(tensors: Iterable[Tensor]) -> None:
    """ComfyUI maps the file, so one that is saved again would change under us, or end the process if it shrank."""
    if os.name != "nt":  # Windows lets nobody overwrite a mapped file
        for tensor in tensors:
            if not tensor.untyped_storage().resizable():
                tensor.data = tensor.clone()  # in place, since the LoRA's node keeps the tensor for its next run


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return all(extreme.isfinite() for extreme in (tensor.float() if tensor.itemsize == 1 else tensor).aminmax())


def misfit_error(key: str, problem: str) -> ValueError:
    """For Qwen-Image-2.1."""
    if OLDER_SIZES & {int(number) for number in re.findall(r"\d+", problem)}:
        return ValueError(
            f"This LoRA is for the older, {OLDER_WIDTH}-wide Qwen-Image, and does not fit Qwen-Image-2.1's {key}. "
            "Use one that was trained on 2.1"
        )
    return ValueError(f"QuickDiT cannot apply a LoRA to {key}: {problem}. Is it for this model?")


def _problem_of(model: Any, key: Any, patch: Any) -> str | None:
    """ComfyUI's own merge decides, on tensors that have only shapes."""
    name, offset = (key, None) if isinstance(key, str) else key[:2]
    with complaints() as problems:
        try:
            if (stored := comfy.utils.get_attr(model, name)) is None:
                return "the model has no such weights"
            weight = torch.empty(stored.shape, dtype=torch.float32, device="meta")
            comfy.lora.calculate_weight([(1.0, patch, 1.0, offset, None)], weight, name)
        except (AttributeError, IndexError, RuntimeError) as error:
            problems.append(str(error))
    return next((x for x in problems if "meta tensor" not in x), None)  # such a merge needs values, as OFT's does


def _fitting(patches: dict[Any, Any], dropped: list[str], key_map: _OurKeyMap) -> dict[Any, Any]:
    changes = [key for key, patch in patches.items() if not is_setting(patch)]
    ours = (key for key in changes if name_of(key).startswith(PREFIX))
    misfits = {key: problem for key in ours if (problem := _problem_of(key_map.model, key, patches[key]))}
    names = list(map(name_of, misfits))
    if misfits and key_map.family is QWEN_IMAGE_21:
        raise misfit_error(names[0], next(iter(misfits.values())))
    if len(misfits) == len(changes):
        detail = some(names + dropped) or "it holds no weights"
        raise ValueError(f"No key of this LoRA fits {key_map.family.name}: {detail}. Use one made for this model.")
    if dropped:
        warn(f"ComfyUI found no layer for these keys of the LoRA, so they have no effect: {some(dropped)}")
    if misfits:
        warn(f"These parts of the LoRA do not fit this model's weights, so they have no effect: {some(names)}")
    return {key: patch for key, patch in patches.items() if key not in misfits}  # a bypass LoRA would fail on them


def _warn_of_lost_bypass(patcher: Any) -> None:
    earlier, last = patcher, patcher.injections.get(_BYPASS)
    while last and (earlier := earlier.parent):
        if earlier.injections.get(_BYPASS, last) != last:
            return warn("ComfyUI keeps only the last of several bypass LoRAs. Add the others with Load LoRA.")


def watch_bypass_loras(patcher: Any) -> None:
    patcher.add_callback(CallbacksMP.ON_PRE_RUN, _warn_of_lost_bypass)


@wraps(_stock_key_map)
def _key_map(model: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    keys = _stock_key_map(model, *args, **kwargs)
    on_our_engine = isinstance(getattr(model, "denoiser", None), Denoiser)
    family = QWEN_IMAGE_21 if on_our_engine else getattr(model, FAMILY, None)
    return _OurKeyMap(keys, model, family) if family else keys


@wraps(_stock_load_lora)
def _load_lora(
    lora: dict[str, Any], to_load: dict[str, Any], log_missing: bool = True, *args: Any, **kwargs: Any
) -> Any:
    if not isinstance(to_load, _OurKeyMap):
        return _stock_load_lora(lora, to_load, log_missing, *args, **kwargs)
    tensors = {key: value for key, value in lora.items() if isinstance(value, Tensor)}
    _copy_out_of_file(tensors.values())
    with complaints() as lines:
        patches = _stock_load_lora(lora, to_load, True, *args, **kwargs)
    dropped = [line.removeprefix(_NOT_LOADED) for line in lines if line.startswith(_NOT_LOADED)]
    unused = set(dropped)
    if damaged := [key for key, tensor in tensors.items() if key not in unused and not _is_finite(tensor)]:
        raise ValueError(
            f"This LoRA holds NaN or infinity in {some(damaged)}. Download it again, or use another version of it."
        )
    if log_missing:
        for line in lines:
            logging.warning(line)
    else:  # a hook LoRA, whose keys for the text encoder are loaded apart
        dropped = [key for key in dropped if not key.startswith(_TEXT_ENCODER)]
        if unused and not dropped and not patches:
            return patches
    patches = _fitting(patches, dropped, to_load)
    warn_of_unread_alpha(tensors)
    return patches


@wraps(_stock_load_bypass)
def _load_bypass(model: Any, *args: Any, **kwargs: Any) -> Any:
    """ComfyUI finds the place of a LoRA for some rows of a layer, but then cannot bypass them."""
    if not hasattr(getattr(model, "model", None), FAMILY):
        return _stock_load_bypass(model, *args, **kwargs)
    with complaints() as lines:
        patched = _stock_load_bypass(model, *args, **kwargs)
    for line in lines:
        logging.warning(line)
    if fused := sorted({match[1] for line in lines if (match := _PART_NOT_LOADED.match(line))}):
        warn(
            "A bypass LoRA cannot change a part of a layer, so its parts for these layers have no effect. Add it with "
            f"Load LoRA instead: {some(fused)}"
        )
    return patched


comfy.lora.model_lora_keys_unet, comfy.lora.load_lora = _key_map, _load_lora
comfy.sd.load_bypass_lora_for_models = _load_bypass
