"""Who attends to whom: within the prefix, and from the target to the stored prefix and itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...kernels.attention.segments import KeySegment
from ...kernels.common.tensors import Tensors
from ...kernels.operations import Operations
from .layout import Segment
from .projections import Projections

# cuDNN builds a plan for each new length. Prefill meets a length only once, so it would never win that time back.
PREFILL_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Sdpa = Callable[[int, Tensor, Tensor, Tensor, Tensor | None], Tensor]  # a block's index, q, k, v [S, H, D], a mask


@dataclass(frozen=True)
class FloatSegment(Tensors):
    keys: Tensor  # [S, H, D]
    values: Tensor  # [S, H, D]


StoredKeys = KeySegment | FloatSegment


def _torch_sdpa(_block: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1).contiguous()


class Attending(NamedTuple):
    kind: str  # "8bit" or "exact"
    sdpa: Sdpa = _torch_sdpa  # for all that is not 8-bit
    owner: object = None  # whose `sdpa` it is, if not torch's

    @property
    def identity(self) -> object:
        """Equal where a prefix would be."""
        return self.kind, self.owner


def _attend_in_8_bits(ops: Operations, prefix: KeySegment | None, own: Projections, out: Tensor) -> Tensor:
    ops.attend(own.q, prefix, ops.quantize_keys(own.k, own.v, own.k_rope), out, own.q_rope)
    return out


def attend_within_prefix(
    ops: Operations, attending: Attending, segments: Sequence[Segment], block: int, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """A reference attends as the target does. Text is always unquantized: it is short, and needs a causal mask."""
    out, start = q.new_empty(q.shape), 0
    with sdpa_kernel(PREFILL_BACKENDS):
        for segment in segments:
            end = start + len(segment.positions)
            if segment.text is None and attending.kind == "8bit":
                earlier = ops.quantize_keys(k[:start], v[:start]) if start else None
                _attend_in_8_bits(ops, earlier, Projections(q, k, v).of_rows(slice(start, end)), out[start:end])
                del earlier  # before the next reference's
            else:
                causal = None if segment.text is None else q.new_ones(end - start, end, dtype=torch.bool).tril(start)
                out[start:end] = attending.sdpa(block, q[start:end], k[:end], v[:end], causal)
            start = end
    return out


def stored_keys(ops: Operations, attending: Attending, k: Tensor, v: Tensor) -> StoredKeys:
    # Copied, because a view would keep q alive too.
    return ops.quantize_keys(k, v) if attending.kind == "8bit" else FloatSegment(k.clone(), v.clone())


def attend_from_target(
    ops: Operations, attending: Attending, prefix: StoredKeys | None, block: int, own: Projections
) -> Tensor:
    if attending.kind == "8bit" and not isinstance(prefix, FloatSegment):
        return _attend_in_8_bits(ops, prefix, own, own.q.new_empty(own.q.shape))
    q, k, v = own.as_floats_(ops)
    if prefix is not None:
        k, v = torch.cat([prefix.keys, k]), torch.cat([prefix.values, v])
    return attending.sdpa(block, q, k, v, None)
