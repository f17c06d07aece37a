"""The peer: the comfy-kitchen and attention calls that stock ComfyUI issues for Qwen-Image-2.1, in the same order.

Two things favour it. Stock embeds the prompt and the references again on every step, which is left out here, and
its layers' Python overhead is absent.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import comfy_kitchen as ck
import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine.qwen_image21.block import Attention, Modulation
from ..engine.qwen_image21.config import EPS, HEAD_DIM, Config
from ..engine.qwen_image21.ends import LAYER_OF_FIELD, Ends
from ..engine.qwen_image21.layout import Segment, Size, as_matrices, lay_out, rope_table
from ..kernels.operations import launch_problem


class StockPrefix(NamedTuple):
    layers: list[tuple[Tensor, Tensor]]  # k and v [1, S, H, D]
    target_rope: Tensor


def require_cuda_backend() -> None:
    """Beating comfy-kitchen's pure-Python build would prove nothing."""
    for operation in ("int8_linear", "adaln", "rms_rope"):
        if (backend := ck.registry.get_capable_backend(operation)) != "cuda":
            reason = ck.list_backends()["cuda"]["unavailable_reason"]
            raise SystemExit(
                f"comfy-kitchen would run {operation} on its '{backend}' backend ({reason}). "
                "Its CUDA kernels need a torch built for CUDA 13, and driver 580 or newer."
            )


def require_both_sides_kernels(device: torch.device) -> None:
    if device.type != "cuda":
        raise SystemExit(f"This needs an NVIDIA GPU, and torch {torch.__version__} sees none.")
    if problem := launch_problem(device):
        raise SystemExit(f"The fused kernels cannot run: {problem}")
    require_cuda_backend()


def _rotations(positions: Tensor, device: torch.device) -> Tensor:
    return as_matrices(rope_table(positions, device)[None])


def _attend(attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, **options: object) -> Tensor:
    return attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2).flatten(2)


class Stock:
    """For a batch of one, on weights with a fused MLP, in bf16 or INT8 as `weights` has them."""

    def __init__(self, config: Config, weights: dict[str, Tensor], int8_attention: bool = False) -> None:
        self._config, self._weights = config, weights
        self._ends = Ends(**{field: weights[f"{layer}.weight"] for field, layer in LAYER_OF_FIELD.items()})
        self._attention = ck.int8_attention if int8_attention else F.scaled_dot_product_attention
        self._zero = self._ends.image_in.new_zeros(1, 1, config.width)

    def _linear(self, layer: str, x: Tensor, swiglu: bool = False) -> Tensor:
        weight = self._weights[f"{layer}.weight"]
        if (scale := self._weights.get(f"{layer}.weight_scale")) is not None:
            return ck.int8_linear(x, weight, scale, convrot=True, input_act="swiglu" if swiglu else None)
        if swiglu:
            gate, up = x.chunk(2, -1)
            x = F.silu(gate) * up
        return F.linear(x, weight)

    def _block_(self, index: int, x: Tensor, modulation: Modulation, rope: Tensor, attend: Attention) -> None:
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
        prefix, text = StockPrefix([], _rotations(positions, context.device)), self._ends.embed_text(context[0])
        parts = [
            text[s.text] if s.reference is None else self._ends.embed_image(references[s.reference][0])
            for s in segments
        ]
        x, rope = torch.cat(parts)[None], _rotations(torch.cat([s.positions for s in segments]), context.device)
        modulation, _ = self._ends.modulate(self._ends.embed_time(torch.zeros(())))
        for index in range(self._config.blocks):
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
        x = self._ends.embed_image(latent[0])[None]
        modulation, final_scale = self._ends.modulate(self._ends.embed_time(sigma[0]))
        for index, cached in enumerate(prefix.layers):
            self._block_(index, x, modulation, prefix.target_rope, partial(self._attend_with, cached))
        return self._ends.velocity(x[0], final_scale, (latent.shape[2], latent.shape[3]))[None]
