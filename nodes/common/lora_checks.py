"""Checks every LoRA that is meant for one of our models, on the node that loads it.

A model never hears of a LoRA's keys that name no layer, nor of a bypass LoRA that has no others. So this wraps the two
functions of ComfyUI that merged, bypass and hook LoRAs all go through. Other models' LoRAs pass as they are.
"""

import logging
import os
from collections.abc import Iterable
from functools import wraps
from typing import Any

import comfy.lora
import comfy.utils
import torch
from torch import Tensor

from ...engine.families import QWEN_IMAGE_21, Family
from ...engine.log import some
from ...engine.qwen_image21.denoiser import Denoiser
from .complaints import complaints
from .lora_alpha import warn_of_unread_alpha
from .messages import warn

PREFIX = "diffusion_model."
FAMILY = "quickdit_family"  # an attribute of a model whose module is ComfyUI's
_NOT_LOADED = "lora key not loaded: "
_TEXT_ENCODER = ("lora_te", "text_encoder")
_stock_key_map, _stock_load_lora = comfy.lora.model_lora_keys_unet, comfy.lora.load_lora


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


def _fits(model: Any, key: Any, patch: Any) -> bool:
    """ComfyUI's own merge decides, on tensors that have only shapes."""
    name, offset = (key, None) if isinstance(key, str) else key[:2]
    with complaints() as problems:
        try:
            weight = torch.empty(comfy.utils.get_attr(model, name).shape, dtype=torch.float32, device="meta")
            comfy.lora.calculate_weight([(1.0, patch, 1.0, offset, None)], weight, name)
        except (AttributeError, IndexError, RuntimeError) as error:
            problems.append(str(error))
    return all("meta tensor" in problem for problem in problems)  # such a merge needs values, as OFT's does


def _check_fit(patches: dict[Any, Any], dropped: list[str], key_map: _OurKeyMap) -> None:
    changes = {key: patch for key, patch in patches.items() if not is_setting(patch)}
    misfits = []
    if key_map.family is not QWEN_IMAGE_21:  # our engine refuses them as it merges
        ours = (key for key in changes if name_of(key).startswith(PREFIX))
        misfits = [name_of(key) for key in ours if not _fits(key_map.model, key, changes[key])]
    if len(misfits) == len(changes):
        detail = some(misfits + dropped) or "it holds no weights"
        raise ValueError(f"No key of this LoRA fits {key_map.family.name}: {detail}. Use one made for this model.")
    if dropped:
        warn(f"ComfyUI found no layer for these keys of the LoRA, so they have no effect: {some(dropped)}")
    if misfits:
        warn(f"These parts of the LoRA do not fit this model's weights, so they have no effect: {some(misfits)}")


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
    _check_fit(patches, dropped, to_load)
    warn_of_unread_alpha(tensors)
    return patches


comfy.lora.model_lora_keys_unet, comfy.lora.load_lora = _key_map, _load_lora
