"""Runs an MLP of ComfyUI's layers on some rows at a time, with each weight fetched and patched once.

A layer does both on every call. Under dynamic VRAM it adds its LoRA in place, so a second call would add it twice.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import comfy.ops
import comfy.weight_adapter
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...engine.single_layers import in_row_chunks, is_one_chunk
from ...kernels.common.uncompiled import uncompiled


@contextmanager
def _replaced(layer: nn.Module, method: str, replacement: Callable[..., Tensor]) -> Iterator[None]:
    own = vars(layer).get(method)
    setattr(layer, method, replacement)
    try:
        yield
    finally:
        if own is None:
            delattr(layer, method)
        else:
            setattr(layer, method, own)


class _FetchedOnce:
    """Takes the place of the method by which a layer fetches its weight and multiplies by it."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._fetch_and_multiply = layer, layer.forward_comfy_cast_weights
        self._multiply = getattr(layer, "_forward", F.linear)
        self._kept: tuple[Tensor, Tensor | None] | None = None

    def _keep_and_multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._kept = weight.clone(), None if bias is None else bias.clone()  # the next layer may reuse their buffer
        return self._multiply(x, weight, bias)

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._kept:
            return self._multiply(x, *self._kept)
        if hasattr(self._layer, "_forward"):  # a layer of a quantized model, which has several ways to fetch
            with _replaced(self._layer, "_forward", self._keep_and_multiply):
                return self._fetch_and_multiply(x, *args, **kwargs)
        weight, bias, stream = comfy.ops.cast_bias_weight(self._layer, x, offloadable=True)
        try:
            return self._keep_and_multiply(x, weight, bias)
        finally:
            comfy.ops.uncast_bias_weight(self._layer, weight, bias, stream)


def _fetches_or_patches(layer: Any, device: torch.device) -> bool:
    if not hasattr(layer, "forward_comfy_cast_weights"):
        return False
    return bool(layer.weight.device != device or layer.weight_function or layer.bias_function)


def _may_need_all_rows(layer: nn.Module) -> bool:
    """Another node's code may treat rows by their place, as a regional LoRA does. ComfyUI's bypass LoRA does not."""
    is_own = getattr(layer.forward, "__func__", None) is type(layer).forward
    by_rows = is_own or isinstance(getattr(layer.forward, "__self__", None), comfy.weight_adapter.BypassForwardHook)
    return bool(layer._forward_hooks or layer._forward_pre_hooks or not by_rows)


@uncompiled
def _run_long_mlp(mlp: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    layers = [layer for layer in mlp.modules() if layer is not mlp]
    if torch.is_grad_enabled() or any(map(_may_need_all_rows, layers)):
        return forward(x)
    with ExitStack() as stack:
        for layer in layers:
            if _fetches_or_patches(layer, x.device):
                stack.enter_context(_replaced(layer, "forward_comfy_cast_weights", _FetchedOnce(layer)))
        return in_row_chunks(forward, x)


@cache
def chunked_class(mlp_class: Any) -> type:
    """A class, since an MLP that held its own `forward` would be a cycle, and keep a dropped model's weights."""

    def forward(mlp: nn.Module, *inputs: Tensor, **options: Any) -> Tensor:
        if options or len(inputs) != 1 or is_one_chunk(inputs[0]):  # another argument may have rows too
            return mlp_class.forward(mlp, *inputs, **options)
        return _run_long_mlp(mlp, partial(mlp_class.forward, mlp), inputs[0])

    return type(mlp_class.__name__, (mlp_class,), {"forward": forward})
