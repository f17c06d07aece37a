"""A model as ComfyUI's own module, with our kernels under its quantized linears and its attention.

The weights stay in ComfyUI's layers, so its LoRAs and its offloading work as ever.
"""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NoReturn

import comfy.model_management
import comfy.sd
import torch.nn.functional as F
from comfy.patcher_extension import CallbacksMP
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

from ...engine.families import Family, open_model_file
from ...engine.files.model_files import ModelFiles
from ...engine.formats import DEFAULT
from ...engine.formats.precision import Precision
from ...engine.log import logger, some
from ...engine.selection import COMPUTE_DTYPES, checked_selection, parse_choices, warn_of_slow_operations
from ...engine.single_layers import fits_kernels, quantized_linear, use_of
from ...kernels.common.uncompiled import uncompiled
from ...kernels.operations import operations_for
from ..common.attention_override import override_attention
from ..common.call_counts import CallCounts
from ..common.job_report import SELECTION, described
from ..common.lora_checks import FAMILY, watch_bypass_loras
from ..common.messages import warn
from ..common.refusals import refuse
from . import read_weights
from .chunked_mlp import run_mlp
from .non_finite import stop_at_non_finite
from .quantized_tensor import from_comfyui_tensor

_WIDENED = "had weights that ComfyUI turned into floats, as it does for a LoRA in low VRAM or a compute dtype"
# One for all models of a precision: some nodes open a second copy of a model, and sample that in the first one's place.
_layer_counts = cache(CallCounts)


def _multiply(calls: CallCounts, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Takes the place of a layer's last step, after ComfyUI has fetched and patched its weight."""
    quantized = from_comfyui_tensor(weight)
    if quantized and not x.requires_grad:
        calls.taken += 1
        return quantized_linear(x, quantized, bias)
    calls.passed_on["were part of training" if quantized else _WIDENED] += 1
    return F.linear(x, weight, bias)


def _multiply_in_float(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight.dequantize() if isinstance(weight, QuantizedTensor) else weight, bias)


def _refuse_saving(*_args: Any, **_kwargs: Any) -> NoReturn:
    refuse(f"saving this model in any precision but {DEFAULT.NAME}")


def _refuse_hook_loras(patcher: Any, *_args: Any, **_kwargs: Any) -> None:
    """ComfyUI writes them into a weight in place, which its layers for quantized models cannot do."""
    if keys := [key for patches in patcher.hook_patches.values() for key in patches]:
        refuse("hook LoRAs on a quantized model, as from a Create Hook LoRA or Create Hook Model as LoRA node", keys)


@cache
def _uncompiled_class(layer_class: Any) -> type:
    """A class, since a layer that held its own `forward` would be a cycle."""
    return type(layer_class.__name__, (layer_class,), {"forward": uncompiled(layer_class.forward)})


def _take_over(layer: Any, multiply: Callable[..., Tensor]) -> None:
    """`torch.compile` is kept out of the whole layer, because it cannot trace a weight in our layout."""
    layer.__class__, layer._forward = _uncompiled_class(layer.__class__), multiply


def _allow_merging(model: nn.Module) -> None:
    """The merge nodes look up each saved tensor as an attribute, which a quantized layer's scale and marker are not."""
    for key in model.state_dict():
        path, _, name = key.rpartition(".")
        if not hasattr(layer := model.get_submodule(path), name):
            setattr(layer, name, None)


def swap_layers(
    model: nn.Module, family: Family, precision: Precision, calls: CallCounts
) -> tuple[list[str], list[str]]:
    """Returns the block linears that our kernels take, and those that they cannot."""
    taken, left = [], []
    module: Any
    for name, module in model.named_modules():
        is_linear = family.is_ours(name)
        if is_linear and module.weight is None:
            raise ValueError(f"{name}.weight is missing from the model's file")
        if name and re.fullmatch(family.chunked_mlps, name):
            # Not its own `forward`: that cycle would keep a dropped model's weights, and ComfyUI may fuse the last
            # layer there, past our kernel.
            module.forward = partial(run_mlp, module.net)
        elif not precision.QUANTIZES:
            if isinstance(getattr(module, "weight", None), QuantizedTensor):
                _take_over(module, _multiply_in_float)
                module._full_precision_mm = True  # or it quantizes the input
        elif (
            is_linear
            and from_comfyui_tensor(module.weight)
            and fits_kernels(module.weight.shape)
            and not module._full_precision_mm
        ):
            _take_over(module, partial(_multiply, calls))
            taken.append(name)
        elif is_linear:
            left.append(name)
    return taken, left


def put_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    for layer, weight in weights.items():
        module: Any = model.get_submodule(layer)
        placed = weight.to(dtype=module.weight.dtype).to(device=module.weight.device)  # both at once would dequantize
        module.weight = nn.Parameter(placed, requires_grad=False)


def open_any_model(family: Family, files: ModelFiles, precision: str, attention: str, **comfyui_options: Any) -> Any:
    choices, device = parse_choices(precision, attention), comfy.model_management.get_torch_device()
    dtype = comfy.model_management.unet_manual_cast(None, device, list(COMPUTE_DTYPES))  # as ComfyUI picks for it
    with open_model_file(files) as checkpoint:
        shapes = read_weights.readable_linears(checkpoint, family)
        own, ops = read_weights.files_precision(checkpoint, shapes), operations_for(device)
        uses = [use_of(n, k, f"{layer}.bias" in checkpoint.entries) for layer, (n, k) in shapes.items()]
        selection = checked_selection(choices, own, ops, device, dtype, uses)
        for notice in selection.notices:
            warn(notice)
        to_read = read_weights.layers_to_read(
            checkpoint, shapes, own, selection.precision, by_name=choices.on(device).precision != "auto"
        )
        kept = {checkpoint.own_precision(layer) for layer in shapes.keys() - to_read.keys()}
        tensors, metadata, ours = read_weights.comfyui_tensors(checkpoint, to_read, selection.precision)
    patcher = comfy.sd.load_diffusion_model_state_dict(tensors, metadata=metadata, **comfyui_options)
    if patcher is None:
        raise ValueError(f"ComfyUI does not recognize {files.name}. If it is a new {family.name} model, update ComfyUI")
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
    if left:
        warn(
            f"QuickDiT leaves these layers of {files.name} to ComfyUI, because they are not {name} in a form that its "
            f"kernels take: {some(left)}"
        )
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
