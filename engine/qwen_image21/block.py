"""The transformer block. Every precision, on every device, runs this code."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...kernels.common.tensors import Tensors
from ...kernels.operations import Operations
from ...kernels.rope import NormRope
from ..formats.precision import Linear, Rows
from .config import EPS, HEAD_DIM
from .projections import Projections

CHUNK_ROWS = 16384  # of a layer at a time. Fixed, since torch's products give other bits at other sizes
Attention = Callable[[Projections], Tensor]  # -> [S, H, D]


@dataclass(frozen=True)
class BlockWeights(Tensors):
    hidden: int  # the MLP's width
    qkv: Linear
    q_norm: Tensor  # [D]
    k_norm: Tensor  # [D]
    out: Linear
    gate_up: Linear
    down: Linear


class Modulation(NamedTuple):
    """Each [width], and the same for all blocks. The gates have been through tanh."""

    scale1: Tensor
    gate1: Tensor
    scale2: Tensor
    gate2: Tensor


Spans = Sequence[tuple[slice, Modulation]]  # row ranges that together cover the sequence


def _chunks(spans: Spans, length: int) -> Iterator[tuple[slice, Modulation]]:
    for rows, modulation in spans:
        start, stop, _ = rows.indices(length)
        for first in range(start, stop, CHUNK_ROWS):
            yield slice(first, min(first + CHUNK_ROWS, stop)), modulation


def project_heads(ops: Operations, x: Tensor, weights: BlockWeights, spans: Spans, rope: Tensor) -> Projections:
    """x [S, width] -> q, k and v, as views of one buffer."""
    qkv = x.new_empty(len(x), 3 * x.shape[1])
    for rows, modulation in _chunks(spans, len(x)):
        weights.qkv.apply(ops, Rows(x[rows], modulation.scale1, EPS), qkv[rows])
    q, k, v = qkv.view(len(x), 3, -1, HEAD_DIM).unbind(1)
    return Projections(q, k, v, NormRope(weights.q_norm, rope, EPS), NormRope(weights.k_norm, rope, EPS))


def run_block_(
    ops: Operations, x: Tensor, weights: BlockWeights, spans: Spans, rope: Tensor, attend: Attention
) -> None:
    """Updates x [S, width] in place."""
    finish_block_(ops, x, weights, spans, attend(project_heads(ops, x, weights, spans, rope)))


def finish_block_(ops: Operations, x: Tensor, weights: BlockWeights, spans: Spans, attended: Tensor) -> None:
    """All that follows attention, which gave [S, H, D]."""
    for rows, modulation in _chunks(spans, len(x)):
        stream = x[rows]
        weights.out.apply(ops, Rows(attended[rows].flatten(1)), stream, modulation.gate1)
        hidden = x.new_empty(len(stream), weights.hidden)
        weights.gate_up.apply(ops, Rows(stream, modulation.scale2, EPS), hidden)
        weights.down.apply(ops, Rows(hidden), stream, modulation.gate2)
        del hidden  # before the next chunk's
