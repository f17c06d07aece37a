"""The layers before and after the blocks. They are never quantized: that costs much accuracy and saves little."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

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

    def embed_text(self, context: Tensor) -> Tensor:
        """[T, C] -> [T, width]."""
        context = context.to(self.text_in)
        normed = F.rms_norm(context.float(), context.shape[1:], self.text_norm.float() + 1, EPS).to(context.dtype)
        return F.linear(F.gelu(F.linear(normed, self.text_in), approximate="tanh"), self.text_out)

    def embed_image(self, latent: Tensor) -> Tensor:
        """[channels, h, w] -> [h * w, width]."""
        # Contiguous, since cuBLAS picks its algorithm, and so its bits, by layout and alignment.
        return F.linear(latent.to(self.image_in).flatten(1).T.contiguous(), self.image_in)

    def embed_prefix(self, prompt: Prompt, segments: Sequence[Segment]) -> list[Tensor]:
        return [
            self.embed_text(prompt.context[s.text])
            if s.reference is None
            else self.embed_image(prompt.references[s.reference])
            for s in segments
        ]

    def embed_time(self, sigma: Tensor) -> Tensor:
        """A scalar noise level -> [width]."""
        sigma = sigma.to(self.time_in.device, torch.float32)
        dtype, half = self.time_in.dtype, TIME_FEATURES // 2
        time = ((sigma * 1000).to(dtype) / 1000).float()  # rounded twice, as ComfyUI does
        angles = 1000 * time * torch.exp(-math.log(10000) * torch.arange(half, device=sigma.device) / half)
        features = torch.cat([angles.cos(), angles.sin()]).to(dtype)
        return F.linear(F.silu(F.linear(features, self.time_in)), self.time_out)

    def modulate(self, time: Tensor) -> tuple[Modulation, Tensor]:
        """`embed_time`'s result -> the blocks' modulation, and the last norm's [width]."""
        embedded = F.silu(time)
        scale1, gate1, scale2, gate2 = F.linear(embedded, self.modulation).chunk(4)
        return Modulation(scale1, gate1.tanh(), scale2, gate2.tanh()), F.linear(embedded, self.final_modulation)

    def velocity(self, x: Tensor, final_scale: Tensor, size: tuple[int, int]) -> Tensor:
        """[h * w, width] -> [channels, h, w]."""
        return F.linear(F.layer_norm(x, x.shape[1:], 1 + final_scale, eps=EPS), self.image_out).T.unflatten(1, size)
