"""The quantized forms of queries, keys and values that attention reads. H counts heads across batch rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensors import Tensors

VALUE_PEAK = 448.0  # the largest FP8 e4m3 number
SMALLEST_VALUE_SCALE = 1e-12  # a constant channel must not divide by zero
# A mean under this share of its channel's range is left in. Values lie on bf16's grid, and a shift finer than that
# makes their rounding lopsided: at 178,560 keys, the bias was twice all other error.
NEGLIGIBLE_MEAN = 1 / 128
WEIGHT_BOOST = 8.0  # softmax weights are kept times 2^8, which lifts small ones out of FP8's subnormals


@dataclass(frozen=True)
class KeyRun(Tensors):
    """Keys and values of consecutive tokens, in tiles of T, centred on their own means and zero-padded.

    A padding key scores 0 and its value is 0, so it adds only a known amount to softmax's denominator, which
    attention takes out again. That needs no mask, and loses no precision: centred keys average a score of 0.
    """

    keys: Tensor  # int8 [H, tiles, T, D], rotated
    key_scale: Tensor  # fp32 [H, tiles]
    key_mean: Tensor  # fp32 [H, D]
    values: Tensor  # fp8 or fp16 [H, tiles, D, T], the tokens in `operand_order`
    value_scale: Tensor  # fp32 [H, D]
    value_mean: Tensor  # fp32 [H, D]
    length: int
    counts: Tensor | None = None  # int32 [B]: under a mask, the run starts with this many keys, and the rest is unused

    @classmethod
    def of(cls, tensors: Sequence[Tensor], length: int, counts: Tensor | None) -> "KeyRun":
        keys, key_scale, key_mean, values, value_scale, value_mean = tensors
        return cls(keys, key_scale, key_mean, values, value_scale, value_mean, length, counts)


class Queries(NamedTuple):
    """Scores are in base 2: codes . keys * scale * key_scale, plus `prefix_bias` for the prefix's keys."""

    codes: Tensor  # int8 [H, S, D], rotated
    scale: Tensor  # fp32 [H, S]
    prefix_bias: Tensor  # fp32 [H, S]: q . (the prefix's key mean - the target's), from the unquantized q


def score_scale(head_dim: int, scale: float | None) -> float:
    """For a softmax in base 2."""
    return math.log2(math.e) * (head_dim**-0.5 if scale is None else float(scale))


def operand_order(tile: int, value_dtype: torch.dtype) -> Tensor:
    """Which token each of a tile's value columns holds.

    Of 16 scores a thread holds columns 2c, 2c + 1, 2c + 8 and 2c + 9, but must supply 4c to 4c + 3 of an 8-bit
    operand. Storing V in the first order saves the shuffles between the two products.
    """
    tokens = torch.arange(tile)
    return tokens.view(-1, 2, 4, 2).transpose(1, 2).flatten() if value_dtype.itemsize == 1 else tokens
