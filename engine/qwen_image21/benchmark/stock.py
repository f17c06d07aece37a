"""The peer: the comfy-kitchen and attention calls that stock ComfyUI issues for Qwen-Image-2.1, in the same order.

Two things favour it. Stock embeds the prompt and the references again on every step, which is left out here, and
its layers' Python overhead is absent.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import comfy_kitchen as ck
import torch
import torch.nn.functional as F
from comfy_kitchen import tensor as kitchen
from torch import Tensor

from ...formats.precision import Precision
from ..block import Modulation
from ..config import EPS, HEAD_DIM, Config
from ..layout import Segment, Size, as_matrices, lay_out, rope_table
from ..outer_layers import LAYER_OF_FIELD, OuterLayers

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
# The layouts whose input ComfyUI quantizes itself, on Blackwell. On other GPUs it widens the weight instead.
QUANTIZED_INPUTS = ("TensorCoreMXFP8Layout", "TensorCoreNVFP4Layout")


def as_kitchens(weight: Tensor, precision: Precision) -> Any:
    layout, options = precision.KITCHEN_LAYOUT
    return kitchen.QuantizedTensor.from_float(weight, layout, **options)


def has_int8_attention(device: torch.device) -> bool:
    return hasattr(ck, "int8_attention_is_available") and ck.int8_attention_is_available(device)


@contextmanager
def comfyuis_backends() -> Iterator[str]:
    """Turns off those of comfy-kitchen's backends that ComfyUI does, and gives the name of the one that is left."""
    unused = ["triton", *["cuda"] * (int(str(torch.version.cuda or 0).split(".")[0]) < 13)]
    unused = [name for name in unused if ck.registry.is_available(name)]
    for name in unused:
        ck.registry.disable(name)
    try:
        yield "cuda" if ck.registry.is_available("cuda") else "eager"
    finally:
        for name in unused:
            ck.registry.enable(name)


class StockPrefix(NamedTuple):
    layers: list[tuple[Tensor, Tensor]]  # k and v [1, S, H, D]
    target_rope: Tensor


def _rotations(positions: Tensor, device: torch.device) -> Tensor:
    return as_matrices(rope_table(positions, device)[None])


def _attend(attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, **options: object) -> Tensor:
    return attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2).flatten(2)


class Stock:
    """For a batch of one, on weights with a fused MLP, as `weights` has them: in bf16, as an INT8
    file's tensors, or from `as_kitchens`."""

    def __init__(
        self, config: Config, weights: dict[str, Tensor], int8_attention: bool = False, repeats: int = 1
    ) -> None:
        """It runs the blocks that many times over."""
        self._config, self._weights, self._repeats = config, weights, repeats
        self._outer = OuterLayers(**{field: weights[f"{layer}.weight"] for field, layer in LAYER_OF_FIELD.items()})
        self._attention = ck.int8_attention if int8_attention else F.scaled_dot_product_attention
        self._zero = self._outer.image_in.new_zeros(1, 1, config.width)

    def _linear(self, layer: str, x: Tensor, swiglu: bool = False) -> Tensor:
        weight = self._weights[f"{layer}.weight"]
        if (scale := self._weights.get(f"{layer}.weight_scale")) is not None:
            return ck.int8_linear(x, weight, scale, convrot=True, input_act="swiglu" if swiglu else None)
        layout = weight._layout_cls if isinstance(weight, kitchen.QuantizedTensor) else None
        fused = swiglu and layout and getattr(kitchen.get_layout_class(layout), "linear_input_act", None)
        if fused and (out := fused(weight, x, input_act="swiglu")) is not NotImplemented:
            return out
        if swiglu:
            gate, up = x.chunk(2, -1)
            x = F.silu(gate) * up
        if layout in QUANTIZED_INPUTS and x.is_cuda and torch.cuda.get_device_capability(x.device)[0] >= 10:
            return F.linear(kitchen.QuantizedTensor.from_float(x[0], layout), weight)[None]
        return F.linear(x, weight)

    def _block_(self, index: int, x: Tensor, modulation: Modulation, rope: Tensor, attend: Attention) -> None:
        index %= self._config.blocks
        attn, mlp = f"transformer_blocks.{index}.attn", f"transformer_blocks.{index}.img_mlp"
        scale1, gate1, scale2, gate2 = (part.view(1, 1, -1) for part in modulation)
        normed = ck.adaln(x, scale1, self._zero, EPS)
        q, k, v = (self._linear(f"{attn}.to_{name}", normed).unflatten(2, (-1, HEAD_DIM)) for name in "qkv")
        q, k = ck.rms_rope(q, k, rope, *(self._weights[f"{attn}.norm_{name}.weight"] for name in "qk"), EPS)
        x.addcmul_(self._linear(f"{attn}.to_out.0", attend(q, k, v)), gate1)
        hidden = self._linear(f"{mlp}.gate_up", ck.adaln(x, scale2, self._zero, EPS))
        x.addcmul_(self._linear(f"{mlp}.out", hidden, swiglu=True), gate2)

    def prefill(self, context: Tensor, target: Size, references: Sequence[Tensor], slots: Sequence[int]) -> StockPrefix:
        sizes = [(reference.shape[2], reference.shape[3]) for reference in references]
        segments, positions = lay_out(torch.ones(context.shape[1], dtype=torch.bool), sizes, slots, target)
        prefix, text = StockPrefix([], _rotations(positions, context.device)), self._outer.embed_text(context[0])
        parts = [
            text[s.text] if s.reference is None else self._outer.embed_image(references[s.reference][0])
            for s in segments
        ]
        x, rope = torch.cat(parts)[None], _rotations(torch.cat([s.positions for s in segments]), context.device)
        modulation, _ = self._outer.modulate(self._outer.embed_time(0.0))
        for index in range(self._config.blocks * self._repeats):
            self._block_(index, x, modulation, rope, partial(self._store_and_attend, prefix, segments))
        return prefix

    def _store_and_attend(
        self, prefix: StockPrefix, segments: list[Segment], q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        prefix.layers.append((k, v))
        parts, start = [], 0
        for segment in segments:
            end = start + len(segment.positions)
            mask = None if segment.text is None else q.new_ones(end - start, end, dtype=torch.bool).tril(start)
            parts.append(
                _attend(F.scaled_dot_product_attention, q[:, start:end], k[:, :end], v[:, :end], attn_mask=mask)
            )
            start = end
        return torch.cat(parts, 1)

    def _attend_with(self, cached: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _attend(self._attention, q, torch.cat([cached[0], k], 1), torch.cat([cached[1], v], 1))

    def step(self, prefix: StockPrefix, latent: Tensor, sigma: Tensor) -> Tensor:
        x = self._outer.embed_image(latent[0])[None]
        modulation, final_scale = self._outer.modulate(self._outer.embed_time(sigma[0]))
        for index, cached in enumerate(prefix.layers):
            self._block_(index, x, modulation, prefix.target_rope, partial(self._attend_with, cached))
        return self._outer.velocity(x[0], final_scale, (latent.shape[2], latent.shape[3]))[None]
