"""A model as ComfyUI's own module, with our kernels under its quantized linears and its attention.

The weights stay in ComfyUI's layers, so its LoRAs and its offloading work as ever.
"""

from functools import cache
from typing import Any, NoReturn

import comfy.model_management
import comfy.sd
import torch
from comfy.patcher_extension import CallbacksMP
from torch import Tensor, nn

from ...engine.families import Family, open_model_file
from ...engine.files.model_files import ModelFiles
from ...engine.files.notices import format_notices
from ...engine.formats import DEFAULT
from ...engine.layer_plan import files_precision, kept_in_full_precision, plan_layers, readable_linears
from ...engine.log import logger, some
from ...engine.selection import checked_selection, parse_choices, warn_of_slow_operations
from ...engine.single_layers import use_of
from ...kernels.operations import operations_for
from ..common.attention_override import override_attention
from ..common.call_counts import CallCounts
from ..common.job_report import SELECTION, described
from ..common.lora_checks import FAMILY, watch_bypass_loras
from ..common.messages import warn
from ..common.refusals import refuse
from .layers import swap_layers
from .non_finite import stop_at_non_finite
from .read_weights import comfyui_tensors

# One for all models of a precision: some nodes open a second copy of a model, and sample that in the first one's place.
_layer_counts = cache(CallCounts)


def _refuse_saving(*_args: Any, **_kwargs: Any) -> NoReturn:
    refuse(f"saving this model in any precision but {DEFAULT.NAME}")


def _refuse_hook_loras(patcher: Any, *_args: Any, **_kwargs: Any) -> None:
    """ComfyUI writes them into a weight in place, which its layers for quantized models cannot do."""
    if keys := [key for patches in patcher.hook_patches.values() for key in patches]:
        refuse("hook LoRAs on a quantized model, as from a Create Hook LoRA or Create Hook Model as LoRA node", keys)


def _allow_merging(model: nn.Module) -> None:
    """The merge nodes look up each saved tensor as an attribute, which a quantized layer's scale and marker are not."""
    for key in model.state_dict():
        path, _, name = key.rpartition(".")
        if not hasattr(layer := model.get_submodule(path), name):
            setattr(layer, name, None)


def put_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    for layer, weight in weights.items():
        module: Any = model.get_submodule(layer)
        placed = weight.to(dtype=module.weight.dtype).to(device=module.weight.device)  # both at once would dequantize
        module.weight = nn.Parameter(placed, requires_grad=False)


def open_any_model(
    family: Family,
    files: ModelFiles,
    precision: str,
    attention: str,
    known_dtype: torch.dtype | None = None,
    **comfyui_options: Any,
) -> Any:
    """known_dtype: that in which ComfyUI runs the model. It is sure only once the model is built."""
    choices, device = parse_choices(precision, attention), comfy.model_management.get_torch_device()
    dtype = known_dtype or comfy.model_management.unet_manual_cast(None, device, [family.dtype, torch.float32])
    with open_model_file(files) as checkpoint:
        shapes = readable_linears(checkpoint, family)
        own, ops = files_precision(checkpoint, shapes), operations_for(device)
        uses = [use_of(n, k, f"{layer}.bias" in checkpoint.entries) for layer, (n, k) in shapes.items()]
        selection = checked_selection(choices, own, ops, device, dtype, uses)
        plan = plan_layers(checkpoint, family, selection.precision, by_name=choices.on(device).precision != "auto")
        read = [layer for layer in shapes if layer in plan]
        for notice in selection.notices + format_notices(checkpoint, read, selection.precision):
            warn(notice)
        kept = set(map(checkpoint.own_precision, unread := shapes.keys() - plan.keys()))
        could_convert = any(checkpoint.options(layer) and not checkpoint.own_precision(layer) for layer in unread)
        spared = kept_in_full_precision(checkpoint, family)
        tensors, metadata, ours = comfyui_tensors(checkpoint, plan)
    patcher = comfy.sd.load_diffusion_model_state_dict(tensors, metadata=metadata, **comfyui_options)
    if patcher is None:
        raise ValueError(f"ComfyUI does not recognize {files.name}. If it is a new {family.name} model, update ComfyUI")
    real = known_dtype or patcher.model.get_dtype_inference()  # --fast, for one, makes it fp16 for more families
    if real != dtype and checked_selection(choices, own, ops, device, real, uses) != selection:
        del patcher, tensors, ours
        return open_any_model(family, files, precision, attention, real, **comfyui_options)
    put_weights(patcher.model.diffusion_model, ours)
    if ours:
        patcher.model.state_dict_for_saving = _refuse_saving
    if patcher.model.model_config.quant_config:
        patcher.add_callback(CallbacksMP.ON_REGISTER_ALL_HOOK_PATCHES, _refuse_hook_loras)
        _allow_merging(patcher.model.diffusion_model)
    setattr(patcher.model, FAMILY, family)
    stop_at_non_finite(patcher)
    watch_bypass_loras(patcher)
    name, report = selection.precision.NAME, described(selection)
    calls = _layer_counts(f"{name}{f' and {DEFAULT.NAME}' * (name != DEFAULT.NAME and DEFAULT in kept)} layer")
    taken, left = swap_layers(patcher.model.diffusion_model, family, selection.precision, calls)
    leaves = f"QuickDiT leaves these layers of {files.name} to ComfyUI, because"
    if by_file := [layer for layer in left if layer in spared]:
        warn(f"{leaves} the file keeps them in full precision: {some(by_file)}")
    if others := [layer for layer in left if layer not in spared]:
        advice = f". To convert the quantized ones while loading, choose the precision {name}." if could_convert else ""
        warn(f"{leaves} they are not {name} in a form that its kernels take: {some(others)}{advice}")
    if taken:
        calls.watch(patcher)
    elif selection.precision.QUANTIZES:
        report = f"Attention {selection.attention}. ComfyUI runs every layer, since QuickDiT has no kernel for them."
    if selection.attention == "8bit":
        override_attention(patcher, by_name=choices.attention != "auto")
    warn_of_slow_operations(device, warn)
    patcher.set_attachments(SELECTION, report)
    logger.info("QuickDiT opened %s: %s", files.name, report)
    return patcher
