"""The quantized keys and values that attention reads, the same on every GPU. H counts heads across batch rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..common.tensors import Tensors

TILE = 128  # keys that share a scale, and whose softmax weights are rounded against one top score
# K's mean is that of a sample. Steps of 2^32 / the golden ratio spread it over any picture's rows and columns.
SAMPLES, GOLDEN_STEP = 128, 2654435769
SMALLEST_VALUE_SCALE = 1e-12  # a constant channel must not divide by zero
# A mean under this share of its channel's range is left in. Taking it out would turn an attention sink's zero value
# into one that INT8 rounds away, and would round values that lie on bf16's grid to one side.
NEGLIGIBLE_MEAN = 1 / 128
# A larger one, up to this many times the values' reach from it, is rounded to whole steps, so that zero has a code.
# Else, beside a few huge values, all the others would be rounded to one side.
ZERO_IS_NEAR = 2


@dataclass(frozen=True)
class KeySegment(Tensors):
    """Keys and values of consecutive tokens, centred on their own means, and zero-padded to whole tiles.

    A padding key scores 0 and its value is 0, so it adds only a known amount to softmax's denominator, which
    attention takes out again. That needs no mask, and loses no precision: some centred key scores at least 0.
    """

    keys: Tensor  # int8 [H, tiles, D / 16, TILE, 16], rotated; see `store_keys`
    key_scale: Tensor  # fp32 [H, tiles]
    key_mean: Tensor  # fp32 [H, D]
    values: Tensor  # int8 [H, tiles, TILE / 16, D, 16]; see `store_values`
    value_scale: Tensor  # fp32 [H, D]
    value_mean: Tensor  # fp32 [H, D]
    length: int
    counts: Tensor | None = None  # int32 [B]: under a mask, only this many keys are there, and the rest is unused

    @classmethod
    def of(cls, tensors: Sequence[Tensor], length: int, counts: Tensor | None) -> "KeySegment":
        keys, key_scale, key_mean, values, value_scale, value_mean = tensors
        return cls(keys, key_scale, key_mean, values, value_scale, value_mean, length, counts)


def score_scale(head_dim: int, scale: float | None) -> float:
    """For a softmax in base 2."""
    return math.log2(math.e) * (head_dim**-0.5 if scale is None else float(scale))


# A tile is stored as the tensor cores read it from shared memory, in chunks of 16 bytes. Within it, channels and
# tokens are in the order in which threads hold them, so that nothing passes between threads.


def store_keys(codes: Tensor) -> Tensor:
    """[tiles, TILE, D] -> [tiles, D / 16, TILE, 16]."""
    return codes.unflatten(2, (-1, 4, 2, 4)).permute(0, 2, 4, 1, 3, 5).reshape(len(codes), -1, TILE, 16)


def load_keys(stored: Tensor) -> Tensor:
    return stored.view(len(stored), -1, 2, TILE, 4, 4).permute(0, 3, 1, 4, 2, 5).flatten(2)


def store_values(codes: Tensor) -> Tensor:
    """[tiles, TILE, D] -> [tiles, TILE / 16, D, 16]."""
    split = codes.view(len(codes), TILE // 16, 2, 4, 2, -1, 4, 4, 2)
    return split.permute(0, 1, 5, 7, 6, 8, 3, 2, 4).reshape(len(codes), TILE // 16, -1, 16)


def load_values(stored: Tensor) -> Tensor:
    split = stored.view(len(stored), TILE // 16, -1, 4, 4, 2, 4, 2, 2)
    return split.permute(0, 1, 7, 6, 8, 2, 4, 3, 5).reshape(len(stored), TILE, -1)
