"""Who attends to whom: within the prefix, and from the target to the stored prefix and itself."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...kernels.attention.runs import KeyRun
from ...kernels.operations import Operations
from .layout import Segment

# cuDNN builds a plan for each new length. Prefill meets a length only once, so it would never win that time back.
PREFILL_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class FloatRun(NamedTuple):
    keys: Tensor  # [S, H, D]
    values: Tensor  # [S, H, D]


StoredRun = KeyRun | FloatRun


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1).contiguous()


def attend_within_prefix(segments: Sequence[Segment], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Always unquantized: it runs once, and every step inherits its error."""
    out, start = q.new_empty(q.shape), 0
    with sdpa_kernel(PREFILL_BACKENDS):
        for segment in segments:
            end, causal = start + len(segment.positions), None
            if segment.text is not None:
                causal = q.new_ones(end - start, end, dtype=torch.bool).tril(start)
            out[start:end], start = _sdpa(q[start:end], k[:end], v[:end], causal), end
    return out


def store_run(ops: Operations, attention: str, k: Tensor, v: Tensor) -> StoredRun:
    # Copied, because a view would keep q alive too.
    return ops.quantize_keys(k, v) if attention == "8bit" else FloatRun(k.clone(), v.clone())


def attend_from_target(
    ops: Operations, attention: str, prefix: StoredRun | None, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    if isinstance(prefix, FloatRun):
        return _sdpa(q, torch.cat([prefix.keys, k]), torch.cat([prefix.values, v]))
    if attention == "exact":
        return _sdpa(q, k, v)
    target, out = ops.quantize_keys(k, v), q.new_empty(q.shape)
    ops.attend(ops.quantize_queries(q, prefix, target), prefix, target, out)
    return out
