"""diffusers writes a LoRA's alpha only into the file's header, which ComfyUI does not apply. This tells the user.

Most LoRA nodes never ask for the header, so this wraps ComfyUI's reading of a file, and notes it on the tensors.
"""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import wraps
from typing import Any

import comfy.utils
from torch import Tensor

from ...engine.files.tensor_file import SUFFIXES
from .messages import warn

_NOTE = "quickdit_alpha_notice"
_stock_load_file = comfy.utils.load_torch_file


def _notice(settings: dict[str, Any]) -> str | None:
    """The settings are PEFT's, with `transformer.` before each name if a pipeline saved them."""
    settings = {name.removeprefix("transformer."): value for name, value in settings.items()}
    alpha, rank = settings["lora_alpha"], settings["r"]
    alphas = {alpha, *(settings.get("alpha_pattern") or {}).values()}
    ranks = {rank, *(settings.get("rank_pattern") or {}).values()}
    found = f"This LoRA has alpha {alpha:g} and rank {rank} only in its header, which ComfyUI does not apply."
    if len(alphas) > 1 or len(ranks) > 1:
        if (settings.get("alpha_pattern"), alpha) == (settings.get("rank_pattern"), rank):
            return None
        return f"{found} Some layers have other values, so no strength is exact. Use a version made for ComfyUI."
    strength = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    return (
        None if strength == 1 else f"{found} For the effect that it was trained with, set its strength to {strength:g}."
    )


@wraps(_stock_load_file)
def _load_file(ckpt: str, *args: Any, **kwargs: Any) -> Any:
    loaded = _stock_load_file(ckpt, *args, **kwargs)
    if str(ckpt).lower().endswith(SUFFIXES):
        tensors = loaded[0] if isinstance(loaded, tuple) else loaded
        if factors := [tensor for key, tensor in tensors.items() if ".lora_A." in key]:
            with suppress(Exception):  # most have no such settings, and odd ones must not stop anybody's load
                header = json.loads(comfy.utils.safetensors_header(ckpt))
                notice = _notice(json.loads(header["__metadata__"]["lora_adapter_metadata"]))
                for factor in factors:
                    setattr(factor, _NOTE, notice)
    return loaded


def warn_of_unread_alpha(tensors: Mapping[str, Tensor]) -> None:
    if not any(key.endswith(".alpha") for key in tensors):
        for notice in {getattr(tensor, _NOTE, "") for tensor in tensors.values()}:
            if notice:
                warn(notice)


comfy.utils.load_torch_file = _load_file
