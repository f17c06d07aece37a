"""The transformer block. Every precision, on every device, runs this code."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.formats.linear import Linear
from ...kernels.operations import Operations
from .config import EPS, HEAD_DIM

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v -> the result, each [S, H, D]


class BlockWeights(NamedTuple):
    qkv: Linear
    q_norm: Tensor  # [D]
    k_norm: Tensor  # [D]
    out: Linear
    gate_up: Linear
    down: Linear

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self)

    def to(self, device: torch.device) -> "BlockWeights":
        return BlockWeights._make(part.to(device) for part in self)


class Modulation(NamedTuple):
    """Each [width], and the same for all blocks. The gates have been through tanh."""

    scale1: Tensor
    gate1: Tensor
    scale2: Tensor
    gate2: Tensor


Spans = Sequence[tuple[slice, Modulation]]  # row ranges that together cover the sequence


def project_heads(ops: Operations, x: Tensor, weights: BlockWeights, spans: Spans, rope: Tensor) -> tuple[Tensor, ...]:
    """x [S, width] -> q, k and v [S, H, D], as views of one buffer."""
    qkv = x.new_empty(len(x), weights.qkv.shape[0])
    for rows, modulation in spans:
        weights.qkv.apply(ops, x[rows], qkv[rows], modulation=modulation.scale1, eps=EPS)
    q, k, v = qkv.view(len(x), 3, -1, HEAD_DIM).unbind(1)
    ops.norm_rope_(q, k, weights.q_norm, weights.k_norm, rope, EPS)
    return q, k, v


def run_block_(
    ops: Operations, x: Tensor, weights: BlockWeights, spans: Spans, rope: Tensor, attend: Attention
) -> None:
    """Updates x [S, width] in place."""
    attended = attend(*project_heads(ops, x, weights, spans, rope)).flatten(1)
    for rows, modulation in spans:
        stream = x[rows]
        weights.out.apply(ops, attended[rows], stream, gate=modulation.gate1)
        hidden = x.new_empty(len(stream), weights.down.shape[1])
        weights.gate_up.apply(ops, stream, hidden, modulation=modulation.scale2, eps=EPS)
        weights.down.apply(ops, hidden, stream, gate=modulation.gate2)
