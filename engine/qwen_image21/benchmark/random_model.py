"""Qwen-Image-2.1 on seeded random weights, since speed does not depend on what the weights mean."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....kernels.operations import Operations
from ...formats.precision import Precision, Weight
from ...memory.offloading import OffloadedBlocks
from ...memory.ram import Ram
from ...selection import Selection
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
class _Reader:
    layers: Mapping[str, Tensor]

    def floats(self, layer: str, dtype: torch.dtype) -> Tensor:
        return self.layers[layer].to(dtype)

    def quantized(self, precision: Precision, *layers: str) -> Weight:
        return precision.quantize(torch.cat([self.layers[layer] for layer in layers]))


def model_of(
    layers: Mapping[str, Tensor], config: Config, repeats: int, selection: Selection, ops: Operations
) -> Model:
    """Its blocks come that many times over, which takes no more memory."""
    read = partial(read_part, _Reader(layers), config=config, precision=selection.precision, dtype=DTYPE, ops=ops)
    outer, *blocks = map(read, range(1 + config.blocks))
    # Sizes of zero, so that none is moved to RAM, and timed with its copy.
    weights: Any = OffloadedBlocks([0] * (1 + len(blocks) * repeats), layers["img_in"].device, Ram())
    weights.fit(math.inf)
    for index, part in enumerate([outer, *blocks * repeats]):
        weights.put(index, part)
    config = replace(config, blocks=config.blocks * repeats)
    return Model(Denoiser(config, weights, selection.applied_to(ops), selection, DTYPE))
