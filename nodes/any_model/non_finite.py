"""Stops a job when ComfyUI's module gives a NaN or an infinity, and finds where it came from."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
from comfy.patcher_extension import WrappersMP
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

from ...engine.non_finite import all_finite

_INPUTS = ("latent", "noise level", "guiding latent", "prompt")  # the first arguments of ComfyUI's `apply_model`


def _damaged_weight(model: nn.Module, layer: str) -> str | None:
    """Of the layer or of a module around it, whose own code runs between its layers."""
    parts = layer.split(".")
    for path in (".".join(parts[:depth]) for depth in range(len(parts), -1, -1)):
        for name, weight in model.get_submodule(path).named_parameters(path, recurse=False):
            is_packed = isinstance(weight, QuantizedTensor) or weight.itemsize == 1
            if not all_finite(weight.dequantize() if is_packed else weight):
                return name
    return None


def _check_layer(model: nn.Module, name: str, _layer: nn.Module, _inputs: object, output: object) -> None:
    if all_finite(output):
        return
    if weight := _damaged_weight(model, name):
        raise FloatingPointError(
            f"A step stopped, because the weight {weight} holds NaN or infinity. The model's file, or one that was "
            "merged into it, is damaged. Download it again."
        )
    raise FloatingPointError(
        f"A step gave NaN or infinity, first at {name or 'the end of the model'}. Try the precision exact. If that "
        "fails too, the model, a LoRA or an input has values that are too large. If it works, please report this."
    )


def _raise_with_cause(model: nn.Module, inputs: tuple[Any, ...], repeat: Callable[[], object]) -> NoReturn:
    """Repeats the call, this time checking every layer, which is too slow always."""
    for name, value in zip(_INPUTS, inputs, strict=False):
        if not all_finite(value):
            raise FloatingPointError(f"A step stopped, because its {name} holds NaN or infinity. Check what made it.")
    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):  # compiled code would skip the hooks
        for name, layer in model.named_modules():
            hooks.enter_context(layer.register_forward_hook(partial(_check_layer, model, name)))
        repeat()
    raise FloatingPointError(
        "A step gave NaN or infinity, but no layer did when it was repeated. Remove the nodes that patch the model. If "
        "that does not help, your GPU or its driver may be unstable. Check its overclocking and temperature."
    )


def _checked_call(apply_model: Any, *args: Any, **kwargs: Any) -> Tensor:
    denoised = apply_model(*args, **kwargs)
    if not all_finite(denoised):
        _raise_with_cause(apply_model.class_obj.diffusion_model, args, partial(apply_model, *args, **kwargs))
    return denoised


def stop_at_non_finite(patcher: Any) -> None:
    patcher.add_wrapper(WrappersMP.APPLY_MODEL, _checked_call)
