"""The layers before and after the blocks. They are never quantized: that costs much accuracy and saves little."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.common.tensors import Tensors
from .block import Modulation
from .config import EPS, TIME_FEATURES
from .inputs import Prompt
from .layout import Segment

LAYER_OF_FIELD = {
    "text_norm": "txt_in.text_norm",
    "text_in": "txt_in.in_layer",
    "text_out": "txt_in.out_layer",
    "image_in": "img_in",
    "time_in": "time_text_embed.timestep_embedder.linear_1",
    "time_out": "time_text_embed.timestep_embedder.linear_2",
    "modulation": "modulation.1",
    "final_modulation": "norm_out.linear",
    "image_out": "proj_out",
}


@dataclass(frozen=True)
class OuterLayers(Tensors):
    text_norm: Tensor
    text_in: Tensor
    text_out: Tensor
    image_in: Tensor
    time_in: Tensor
    time_out: Tensor
    modulation: Tensor
    final_modulation: Tensor
    image_out: Tensor
    calls: Any = None  # a function for some of the fields, in place of `own_result`

    def own_result(self, field: str, x: Tensor) -> Tensor:
        weight = getattr(self, field)
        if weight.ndim == 2:
            return F.linear(x.to(weight), weight)
        return F.rms_norm(x.to(weight.device).float(), weight.shape, weight.float() + 1, EPS).to(weight.dtype)

    def _layer(self, field: str, x: Tensor) -> Tensor:
        call = self.calls and self.calls.get(field)
        return call(x[None])[0].to(x) if call else self.own_result(field, x)

    def embed_text(self, context: Tensor) -> Tensor:
        """[T, C] -> [T, width]."""
        normed = self._layer("text_norm", context.to(self.text_in))
        return self._layer("text_out", F.gelu(self._layer("text_in", normed), approximate="tanh"))

    def embed_image(self, latent: Tensor) -> Tensor:
        """[channels, h, w] -> [h * w, width]."""
        # Contiguous, since cuBLAS picks its algorithm, and so its bits, by layout and alignment.
        return self._layer("image_in", latent.to(self.image_in).flatten(1).T.contiguous())

    def embed_prefix(self, prompt: Prompt, segments: Sequence[Segment]) -> list[Tensor]:
        return [
            self.embed_text(prompt.context[s.text])
            if s.reference is None
            else self.embed_image(prompt.references[s.reference])
            for s in segments
        ]

    def embed_time(self, sigma: Tensor | float, rounds_twice: bool = True) -> Tensor:
        """A scalar noise level -> [width]. ComfyUI rounds it twice, and diffusers' model once."""
        sigma = torch.as_tensor(sigma, dtype=torch.float32, device=self.time_in.device)
        dtype, half = self.time_in.dtype, TIME_FEATURES // 2
        time = ((sigma * 1000).to(dtype) / 1000 if rounds_twice else sigma.to(dtype)).float()
        angles = (
            1000
            * time
            * torch.exp(-math.log(10000) * torch.arange(half, dtype=torch.float32, device=sigma.device) / half)
        )
        features = torch.cat([angles.cos(), angles.sin()]).to(dtype)
        return self._layer("time_out", F.silu(self._layer("time_in", features)))

    def modulate(self, time: Tensor) -> tuple[Modulation, Tensor]:
        """`embed_time`'s result -> the blocks' modulation, and the last norm's [width]."""
        embedded = F.silu(time)
        scale1, gate1, scale2, gate2 = self._layer("modulation", embedded).chunk(4)
        return Modulation(scale1, gate1.tanh(), scale2, gate2.tanh()), self._layer("final_modulation", embedded)

    def velocity(self, x: Tensor, final_scale: Tensor, size: tuple[int, int]) -> Tensor:
        """[h * w, width] -> [channels, h, w]."""
        return self._layer("image_out", F.layer_norm(x, x.shape[1:], 1 + final_scale, eps=EPS)).T.unflatten(1, size)
