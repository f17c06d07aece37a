"""Qwen-Image-2.1 on seeded random weights, since speed does not depend on what the weights mean."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ....kernels.operations import Operations
from ...formats import FORMAT_OF_PRECISION, Quantized
from ...memory.ram import Ram
from ...memory.weights import OffloadedWeights
from ...selection import Selection
from .. import memory
from ..config import Config
from ..denoiser import Denoiser
from ..model import Model
from ..weights import read_part

DTYPE = torch.bfloat16
QK_NORM = 2.0  # sharpens attention, and so magnifies any error in q and k
MODULATION_GAIN = 1.5  # gives scales and gates of about 0.3


def random_layers(config: Config, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """In fp32."""
    generator = torch.Generator(device).manual_seed(0)
    for layer, shape in config.layer_shapes().items():
        weight = torch.randn(shape, generator=generator, device=device).mul_(shape[-1] ** -0.5)
        if layer.endswith(("norm_q", "norm_k")):
            weight.fill_(QK_NORM)
        yield layer, weight.mul_(MODULATION_GAIN) if layer == "modulation.1" else weight


@dataclass
class _Source:
    """Stands for a checkpoint. Its blocks come that many times over, which takes no more memory."""

    layers: Mapping[str, Tensor]
    config: Config
    repeats: int
    precision: str

    def floats(self, layer: str, dtype: torch.dtype) -> Tensor:
        return self.layers[layer].to(dtype)

    def quantized(self, precision: str, *layers: str) -> Quantized:
        return FORMAT_OF_PRECISION[precision].quantize(torch.cat([self.layers[layer] for layer in layers]))

    def part_of(self, layer: str) -> int:
        return memory.part_of(layer)

    def part_sizes(self) -> list[int]:
        return [0] * (1 + self.config.blocks * self.repeats)  # so that none is moved to RAM, and timed with its copy

    def workspace_bytes(self, edited: bool) -> int:
        return 0

    def build(
        self, parts: Sequence[int], edits: object, ops: Operations, device: torch.device
    ) -> Iterator[tuple[int, Any]]:
        outer, *blocks = (
            read_part(self, i, self.config, self.precision, DTYPE, ops) for i in range(1 + self.config.blocks)
        )
        yield from enumerate([outer, *blocks * self.repeats])


def model_of(
    layers: Mapping[str, Tensor], config: Config, repeats: int, selection: Selection, ops: Operations
) -> Model:
    weights = OffloadedWeights(_Source(layers, config, repeats, selection.precision), layers["img_in"].device, Ram())
    weights.fit(math.inf)
    weights.complete(ops)
    return Model(
        Denoiser(replace(config, blocks=config.blocks * repeats), weights, selection.applied_to(ops), selection, DTYPE)
    )
