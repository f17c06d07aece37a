"""How many bytes the model needs, from its sizes alone."""

import math

import torch

from ...kernels.attention.workspace import key_regions, size_of
from ...kernels.gpu import Tuning
from .config import HEAD_DIM, Config, is_block_linear


def part_of(layer: str) -> int:
    """The weights come in parts: the ends, then each block."""
    return 1 + int(layer.split(".")[1]) if layer.startswith("transformer_blocks.") else 0


def part_sizes(config: Config, precision: str, dtype: torch.dtype) -> list[int]:
    sizes = [0] * (1 + config.blocks)
    for layer, shape in config.layer_shapes().items():
        as_int8 = precision == "int8" and is_block_linear(layer)
        sizes[part_of(layer)] += shape[0] * (shape[1] + 4) if as_int8 else math.prod(shape) * dtype.itemsize
    return sizes


def prefix_bytes(config: Config, tokens: int, attention: str, dtype: torch.dtype, tuning: Tuning) -> int:
    """One prompt's stored keys and values."""
    if attention == "8bit" and tokens:
        return config.blocks * size_of(key_regions(config.heads, tokens, HEAD_DIM, tuning))
    return config.blocks * 2 * tokens * config.width * dtype.itemsize


def activation_bytes(config: Config, tokens: int, fused: bool, attention: str, dtype: torch.dtype) -> int:
    """An upper estimate for a step or a prefill, whichever has more `tokens`. `fused` is for INT8 on the kernels."""
    if fused:
        attending = (8 if attention == "8bit" else 11) * config.width  # exact attention joins prefix and target
        return tokens * max(attending, 2 * config.width + 2 * config.hidden) * dtype.itemsize
    return tokens * (8 * config.width + 4 * config.hidden) * 4
