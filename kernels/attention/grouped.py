"""8-bit attention for any model: it checks its inputs, and works through the heads in groups that fit in memory."""

import math
import warnings

import torch
from torch import Tensor

from ..common.cuda_launcher import aligned
from ..common.uncompiled import uncompiled
from ..gpu import available_bytes, running_on
from ..operations import DTYPES, Operations, launch_problem, operations_for
from ..selfcheck import Check, attention_check, require
from .workspace import HEAD_DIMS, plan

ALWAYS_FITS = 64 << 20  # bytes; asking the driver what is free would take longer than such a call


@uncompiled
def quantized_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    key_mask: Tensor | None = None,
    scale: float | None = None,
    budget: float | None = None,
) -> Tensor:
    """softmax(q k^T * scale) v, with q, k, v and the weights in 8-bit integers. It has no backward pass.

    q: [B, H, Sq, D], with D 64 or 128. k and v: [B, H, Sk, D]. They are read in place if each head is dense and
        aligned to 16 bytes, so [B, S, H * D] needs only a view.
        The result's memory is in q's order of those two.
    key_mask: bool [B or 1, Sk], true where a key counts. A row with no such key gives zeros.
    scale: by default 1 / sqrt(D).
    budget: the most bytes of workspace. By default what the GPU has free. The result does not depend on it.
    """
    _check(q, k, v, key_mask, scale)
    if problem := launch_problem(q.device):
        warnings.warn(f"QuickDiT's attention runs on slow PyTorch operations: {problem}", stacklevel=2)
    require(ops := operations_for(q.device), q.device, check_for(q, key_mask))
    return attend_in_groups(ops, q, k, v, key_mask, scale, budget, q.stride(1) < q.stride(2))


def check_for(q: Tensor, key_mask: Tensor | None) -> Check:
    return attention_check(q.dtype, q.shape[3], key_mask is not None)


def _check(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, scale: float | None) -> None:
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or (*q.shape[:2], q.shape[3]) != (*k.shape[:2], k.shape[3]):
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
        raise ValueError(f"q must be [B, H, Sq, D], and k and v [B, H, Sk, D], but they are {shapes}")
    if q.shape[3] not in HEAD_DIMS:
        raise ValueError(f"the head size must be 64 or 128, not {q.shape[3]}")
    if q.dtype not in DTYPES or len({(x.dtype, x.device) for x in (q, k, v)}) > 1:
        kinds = ", ".join(f"{x.dtype} on {x.device}" for x in (q, k, v))
        raise ValueError(f"q, k and v must be all bf16, fp16 or fp32, on one device, but they are {kinds}")
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        raise ValueError("quantized_attention has no backward pass. Call it under torch.no_grad()")
    if key_mask is not None and (
        key_mask.dtype != torch.bool or key_mask.shape not in [(b, k.shape[2]) for b in (1, len(k))]
    ):
        raise ValueError(f"key_mask must be bool [{len(k)}, {k.shape[2]}], not {key_mask.dtype} {list(key_mask.shape)}")
    if scale is not None and not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive, not {scale}")


def attend_in_groups(
    ops: Operations,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    scale: float | None,
    budget: float | None,
    tokens_first: bool,
    at_least: int = 0,
) -> Tensor:
    """With `tokens_first`, the result's memory is [B, S, H, D].

    With `at_least`, that many bytes count as free, and so does one head's need.
    """
    if not q.numel() or not k.numel():
        return torch.zeros_like(q)
    (batch, heads, q_len, head_dim), k_len = q.shape, k.shape[2]
    q, k, v = map(aligned, (q, k, v))
    key_mask = None if key_mask is None else key_mask.to(q.device).expand(batch, -1)

    workspace = plan(batch, heads, q_len, k_len, head_dim, budget)
    if budget is None and q.is_cuda and workspace.nbytes > ALWAYS_FITS:
        # Asked beforehand, since Windows would spill to RAM instead of failing.
        floor = at_least and max(at_least, plan(1, 1, q_len, k_len, head_dim, None).nbytes)
        free = max(floor, available_bytes(q.device) - q.nbytes)
        workspace = plan(batch, heads, q_len, k_len, head_dim, free)
    out = q.new_empty(batch, q_len, heads, head_dim).transpose(1, 2) if tokens_first else q.new_empty(q.shape)
    while True:
        try:
            with running_on(q.device):
                _attend(
                    ops, [x.permute(2, 0, 1, 3) for x in (q, k, v, out)], key_mask, scale, workspace.heads_per_group
                )
            return out
        except torch.OutOfMemoryError:  # free memory may be in pieces
            if workspace.heads_per_group == 1:
                raise
        smaller = max(workspace.nbytes // 2, plan(1, 1, q_len, k_len, head_dim, None).nbytes)
        workspace = plan(batch, heads, q_len, k_len, head_dim, smaller)


def _attend(ops: Operations, tensors: list[Tensor], key_mask: Tensor | None, scale: float | None, group: int) -> None:
    """`tensors` are q, k, v and the output, each [S, B, H, D]."""
    _, batch, heads, _ = tensors[0].shape
    rows_at_once = max(1, group // heads)
    for row in range(0, batch, rows_at_once):
        rows = slice(row, row + rows_at_once)
        for head in range(0, heads, group):
            is_whole = group >= batch * heads
            q, k, v, out = tensors if is_whole else (x[:, rows, head : head + group] for x in tensors)
            keys = ops.quantize_keys(k, v, None, None if key_mask is None else key_mask[rows])
            ops.attend(q, None, keys, out, None, scale)
            del keys  # before the next group's is allocated
