"""How many bytes the model needs, from its sizes alone."""

import math

import torch

from ...kernels.attention.workspace import key_regions, size_of
from ...kernels.gpu import Tuning
from ..formats.precision import Precision
from .block import CHUNK_ROWS
from .config import HEAD_DIM, Config

SLACK = 384 << 20  # bytes, for libraries' workspaces and for free memory that lies in pieces


def part_of(layer: str) -> int:
    """The weights come in parts: the outer layers, then each block."""
    return 1 + int(layer.split(".")[1]) if layer.startswith("transformer_blocks.") else 0


def part_sizes(config: Config, precision: Precision, dtype: torch.dtype, tuning: Tuning) -> list[int]:
    outer = sum(math.prod(shape) for layer, shape in config.layer_shapes().items() if not part_of(layer))
    width, hidden = config.width, config.hidden
    shapes = [(3 * width, width), (width, width), (2 * hidden, width), (width, hidden)]
    linears = sum(precision.arranged_bytes(n, k, tuning, dtype) for n, k in shapes)
    return [outer * dtype.itemsize, *[linears + 2 * HEAD_DIM * dtype.itemsize] * config.blocks]


def key_segment_sizes(config: Config, tokens: int, attention: str, dtype: torch.dtype) -> list[int]:
    """Of one prompt's stored keys and values, block by block."""
    if not tokens:
        return []
    in_8_bits, exact = size_of(key_regions(config.heads, tokens, HEAD_DIM)), 2 * tokens * config.width * dtype.itemsize
    return [in_8_bits if attention == "8bit" and i not in config.exact_blocks else exact for i in range(config.blocks)]


def bytes_for_calls(config: Config, tokens: int, dtype: torch.dtype) -> int:
    """More for an unmerged LoRA: the gates and ups, its own result for them, that scaled, and their sum."""
    return 7 * min(tokens, CHUNK_ROWS) * config.hidden * dtype.itemsize


def activation_bytes(
    config: Config, tokens: int, precision: Precision, fused: bool, attention: str, dtype: torch.dtype
) -> int:
    """An upper estimate for a step or a prefill, whichever has more `tokens`, on the kernels or on their twins."""
    chunk = min(tokens, CHUNK_ROWS) * config.hidden
    expanded = 2 * config.hidden * config.width * precision.EXPANDS  # the largest weight, as INT8
    if not fused:
        return (8 * tokens * config.width + 4 * chunk) * 4 + 20 * expanded
    # Exact attention joins prefix and target.
    attending = (8 if attention == "8bit" and not config.exact_blocks else 11) * tokens * config.width
    mlp = 2 * tokens * config.width + precision.HIDDEN_COPIES * chunk
    return max(attending, mlp) * dtype.itemsize + expanded
