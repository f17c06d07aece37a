"""Our formats as a layout of ComfyUI's quantized tensor, so that it offloads them and merges LoRAs into them.

Its own layouts would not do: some have no low-rank branch, an older ComfyUI lacks some, and under others it quantizes
a layer's input before the layer sees it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from comfy.quant_ops import QuantizedLayout, QuantizedTensor, register_layout_class
from comfy_kitchen.tensor import BaseLayoutParams
from torch import Tensor

from ...engine.files.layer_reader import seeded
from ...engine.formats import DEFAULT
from ...engine.formats.precision import Weight
from ...kernels.common.hadamard import GROUP
from ...kernels.common.tensors import pack_into, packed_bytes, placeholder_of, unpacked
from ...kernels.gpu import running_on

NAME = "QuickDiTLayout"


class QuickDiTLayout(QuantizedLayout):
    """All of a weight's tensors lie in the one buffer that ComfyUI counts, page-locks and copies."""

    @dataclass(frozen=True)
    class Params(BaseLayoutParams):
        placeholder: Weight

        def _tensor_fields(self) -> list[str]:
            return []

    @classmethod
    def pack(cls, weight: Weight, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> tuple:
        buffer = torch.empty(packed_bytes(weight), dtype=torch.uint8, device=device)
        pack_into(buffer, weight)
        return buffer, cls.Params(scale=None, orig_dtype=dtype, orig_shape=shape, placeholder=placeholder_of(weight))

    @classmethod
    def quantize(cls, tensor: Tensor, before: Weight, stochastic_rounding: int | None = 0, **_: Any) -> tuple:
        """ComfyUI calls it with a LoRA merged in, and a seed for the layer."""
        with running_on(tensor.device):
            before = before.map(lambda part: part.to(tensor.device))
            weight = before.edited(tensor, seeded(tensor.device, str(stochastic_rounding)))
            return cls.pack(weight, tuple(tensor.shape), tensor.dtype, tensor.device)

    @classmethod
    def requantize_kwargs(cls, qtensor: Any) -> dict[str, Any]:
        return {"before": from_comfyui_tensor(qtensor)}

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Params) -> Tensor:
        with running_on(qdata.device):
            return unpacked(params.placeholder, qdata).dequantize().to(params.orig_dtype)

    @classmethod
    def get_plain_tensors(cls, qtensor: Any) -> tuple[Tensor]:
        return (qtensor._qdata,)

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Params) -> dict[str, Tensor]:
        return {"": qdata}


register_layout_class(NAME, QuickDiTLayout)


def as_comfyui_tensor(weight: Weight, shape: tuple[int, ...]) -> Tensor:
    """In RAM."""
    buffer, params = QuickDiTLayout.pack(weight, shape, torch.bfloat16, torch.device("cpu"))
    return QuantizedTensor(buffer, NAME, params)


def _views_of(weight: Any) -> Weight:
    """Kept on the tensor, so that they go when ComfyUI moves it. Making them takes longer than a product's launches."""
    views: Any
    buffer, placeholder, views = getattr(weight, "_quickdit_views", (None, None, None))
    if buffer is not weight._qdata or placeholder is not weight._params.placeholder:
        views = unpacked(weight._params.placeholder, weight._qdata)
        weight._quickdit_views = weight._qdata, weight._params.placeholder, views
    return views


def from_comfyui_tensor(weight: Any) -> Weight | None:
    """None for a weight that our kernels cannot take."""
    if not isinstance(weight, QuantizedTensor):
        return None
    params = weight._params
    if weight._layout_cls == NAME:
        return _views_of(weight)
    if weight._layout_cls != DEFAULT.KITCHEN_LAYOUT[0]:
        return None
    rearranged = getattr(params, "transposed", False) or getattr(params, "tiled", False)
    if rearranged or not params.convrot or params.convrot_groupsize != GROUP:
        return None
    scale, rows = params.scale.float().flatten(), params.orig_shape[0]
    return DEFAULT(weight._qdata, scale if scale.shape == (rows,) else scale.expand(rows).contiguous())
