"""Puts our kernels under the block linears of ComfyUI's module."""

import re
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import comfy.ops
import torch.nn.functional as F
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

from ...engine.families import Family
from ...engine.formats.precision import Precision
from ...engine.single_layers import fits_kernels, quantized_linear
from ...kernels.common.uncompiled import uncompiled
from ..common.call_counts import CallCounts
from .chunked_mlp import chunked_class
from .quantized_tensor import from_comfyui_tensor

_WIDENED = "had weights that ComfyUI turned into floats, as it does for a LoRA in low VRAM or a compute dtype"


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


@cache
def _uncompiled_class(layer_class: Any) -> type:
    """A class, since a layer that held its own `forward` would be a cycle."""
    return type(layer_class.__name__, (layer_class,), {"forward": uncompiled(layer_class.forward)})


def _take_over(layer: Any, multiply: Callable[..., Tensor]) -> None:
    """`torch.compile` is kept out of the whole layer, because it cannot trace a weight in our layout."""
    layer.__class__, layer._forward = _uncompiled_class(layer.__class__), multiply


class _WithoutWeight:
    """A layer that can only be called."""

    weight = None
    _full_precision_mm = True  # or a newer ComfyUI would take it for a float layer, and fetch its weight

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._layer(*args, **kwargs)


_stock_linear_input_act = comfy.ops.linear_input_act


@wraps(_stock_linear_input_act)
def _linear_input_act(linear: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Where ComfyUI sees an INT8 weight, it multiplies by that itself: past our kernels, hooks and bypass LoRAs."""
    is_ours = getattr(linear, "quickdit_must_be_called", False)
    return _stock_linear_input_act(_WithoutWeight(linear) if is_ours else linear, *args, **kwargs)


comfy.ops.linear_input_act = _linear_input_act


def swap_layers(
    model: nn.Module, family: Family, precision: Precision, calls: CallCounts
) -> tuple[list[str], list[str]]:
    """Returns the block linears that our kernels take, and those that they cannot."""
    taken, left = [], []
    module: Any
    for name, module in model.named_modules():
        if is_linear := family.is_ours(name):
            if module.weight is None:
                raise ValueError(f"{name}.weight is missing from the model's file")
            module.quickdit_must_be_called = True
        if name and re.fullmatch(family.chunked_mlps, name):
            module.__class__ = chunked_class(module.__class__)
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
