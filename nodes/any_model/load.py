"""LTX-2.5 as ComfyUI's own module, with our kernels under its quantized linears and its attention.

The weights stay in ComfyUI's layers, so its LoRAs and its offloading work as ever.
"""

from functools import partial
from typing import Any, NoReturn

import comfy.model_management
import comfy.sd
import torch.nn.functional as F
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

from ...engine.files.checkpoint import open_checkpoint
from ...engine.files.model_files import ModelFiles
from ...engine.log import logger, some
from ...engine.qwen_image21.loading import COMPUTE_DTYPES, warn_of_slow_operations
from ...engine.selection import checked_selection, parse_choices
from ...engine.single_layers import fits_kernels, in_row_chunks, quantized_linear, use_of
from ...kernels.operations import operations_for
from ..common.attention_override import override_attention
from ..common.call_counts import CallCounts
from ..common.job_report import SELECTION, as_stock
from ..common.messages import warn
from ..common.refusals import refuse
from . import read_weights
from .quantized_tensor import from_comfyui_tensor

_WIDENED = "weights that it widened to float, as it does for a LoRA in low VRAM or another compute dtype"


def _multiply(calls: CallCounts, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Takes the place of a layer's last step, after ComfyUI has fetched and patched its weight."""
    quantized = from_comfyui_tensor(weight)
    if quantized and not x.requires_grad:
        calls.taken += 1
        return quantized_linear(x, quantized, bias)
    calls.passed_on["training" if quantized else _WIDENED] += 1
    return F.linear(x, weight, bias)


def _multiply_in_float(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight.dequantize() if isinstance(weight, QuantizedTensor) else weight, bias)


def _refuse_saving(*_args: Any, **_kwargs: Any) -> NoReturn:
    refuse("saving LTX in any precision but int8")


def swap_layers(model: nn.Module, precision: str, calls: CallCounts) -> tuple[list[str], list[str]]:
    """Returns the block linears that our kernels take, and those that they cannot."""
    taken, left = [], []
    module: Any
    for name, module in model.named_modules():
        is_linear = read_weights.BLOCK_LINEAR.fullmatch(name)
        if is_linear and module.weight is None:
            raise ValueError(f"{name}.weight is missing from the model's file")
        if name.startswith("transformer_blocks.") and name.endswith((".ff", ".audio_ff")):
            # Not its own `forward`: that cycle would keep a dropped model's weights, and ComfyUI may fuse the last
            # layer there, past our kernel.
            module.forward = partial(in_row_chunks, module.net)
        elif precision == "exact":
            if isinstance(getattr(module, "weight", None), QuantizedTensor):
                module._forward, module._full_precision_mm = _multiply_in_float, True  # or it quantizes the input
        elif (
            is_linear
            and from_comfyui_tensor(module.weight)
            and fits_kernels(module.weight.shape)
            and not module._full_precision_mm
        ):
            module._forward = partial(_multiply, calls)
            taken.append(name)
        elif is_linear:
            left.append(name)
    return taken, left


def put_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    for layer, weight in weights.items():
        module: Any = model.get_submodule(layer)
        placed = weight.to(dtype=module.weight.dtype).to(device=module.weight.device)  # both at once would dequantize
        module.weight = nn.Parameter(placed, requires_grad=False)


def open_ltx(files: ModelFiles, precision: str, attention: str, **comfyui_options: Any) -> Any:
    choices, device = parse_choices(precision, attention), comfy.model_management.get_torch_device()
    dtype = comfy.model_management.unet_manual_cast(None, device, list(COMPUTE_DTYPES))  # as ComfyUI picks for it
    with open_checkpoint(files) as checkpoint:
        shapes = read_weights.readable_linears(checkpoint)
        own, ops = read_weights.files_precision(checkpoint, shapes), operations_for(device)
        uses = [use_of(n, k, f"{layer}.bias" in checkpoint.entries) for layer, (n, k) in shapes.items()]
        selection = checked_selection(choices, own, ops, device, dtype, uses)
        for notice in selection.notices:
            warn(notice)
        to_read = read_weights.layers_to_read(
            checkpoint, shapes, own, selection.precision, by_name=choices.precision != "auto"
        )
        kept = {checkpoint.own_precision(layer) for layer in shapes.keys() - to_read.keys()}
        tensors, metadata, ours = read_weights.comfyui_tensors(checkpoint, to_read, selection.precision)
    patcher = comfy.sd.load_diffusion_model_state_dict(tensors, metadata=metadata, **comfyui_options)
    if patcher is None:
        raise ValueError(f"ComfyUI does not recognize {files.name}. If it is a new LTX model, update ComfyUI")
    put_weights(patcher.model.diffusion_model, ours)
    if ours:
        patcher.model.state_dict_for_saving = _refuse_saving
    has_int8 = selection.precision != "int8" and "int8" in kept
    calls = CallCounts(f"{selection.precision}{' and int8' * has_int8} linears")
    taken, left = swap_layers(patcher.model.diffusion_model, selection.precision, calls)
    if left:
        warn(
            f"QuickDiT leaves these layers of {files.name} to ComfyUI, as they are not {selection.precision}: {some(left)}"
        )
    if taken:
        calls.watch(patcher)
    elif selection.precision != "exact":
        selection = as_stock("No layer of this file is in a format of ours", selection.attention)
    if selection.attention == "8bit":
        override_attention(patcher, by_name=choices.attention != "auto")
    warn_of_slow_operations(device, warn)
    patcher.set_attachments(SELECTION, selection)
    logger.info(f"QuickDiT opened {files.name}: precision {selection.precision}, attention {selection.attention}")
    return patcher
