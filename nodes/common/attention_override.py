"""8-bit attention in ComfyUI's slot for an attention override."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...kernels.attention.grouped import attend_in_groups, check_for
from ...kernels.attention.workspace import HEAD_DIMS
from ...kernels.common.uncompiled import uncompiled
from ...kernels.operations import DTYPES, launch_problem, operations_for
from ...kernels.selfcheck import KernelFault, fault_of
from .call_counts import CallCounts
from .messages import warn

SLOT = "optimized_attention_override"
MIN_TOKENS = 8192  # shorter calls gain little
RECLAIMABLE = 256 << 20  # bytes. With dynamic VRAM, memory that looks taken is given up on demand
MASKED_OUT = -1e4  # in an additive mask
NEEDS_FULL_PRECISION = (
    "were marked by the model as needing full precision, as LTX does when a guide has a mask or a strength other than 1"
)
# They ask for nothing that we would not do: sums are in fp32 anyway, and unequal head counts show in the shapes.
_HARMLESS_OPTIONS = {"transformer_options", "_inside_attn_wrapper", "enable_gqa", "preferred_attention"}


class _NotOurs(Exception):
    """Its argument says what such calls did."""


def _key_mask(mask: Tensor, batch: int, keys: int) -> Tensor:
    """ComfyUI's masks are [Sq, Sk], [B, Sq, Sk] or [B, H, Sq, Sk], with any size but the last as 1."""
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:-1])]  # undoes `expand`
    if mask.shape[-1:] != (keys,) or mask.shape[1 if mask.ndim > 2 else 0 : -1].numel() != 1:
        raise _NotOurs("had a mask that is more than padding")
    mask = mask.reshape(-1, keys)
    counts = mask if mask.dtype == torch.bool else mask == 0
    is_padding = counts.any(1).all() & (mask.dtype == torch.bool or (counts | (mask <= MASKED_OUT)).all())
    if len(mask) not in (1, batch) or not is_padding:
        raise _NotOurs("had a mask that is more than padding")
    return counts


class AttentionOverride:
    def __init__(self, previous: Callable[..., Tensor] | None, min_tokens: int, by_name: bool = True) -> None:
        """A variant that fails its self-check stops the job if 8-bit attention was asked for `by_name`."""
        self._by_name = by_name
        self._previous: Any = previous._previous if isinstance(previous, AttentionOverride) else previous
        self._min_tokens, self.calls = min_tokens, CallCounts("attention")

    @uncompiled  # with the counts, each of whose values would be compiled anew
    def __call__(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        try:
            out = self._attend(*args, **kwargs)
        except _NotOurs as reason:
            self.calls.passed_on[str(reason)] += 1
        else:
            self.calls.taken += 1
            return out
        return self._previous(original, *args, **kwargs) if self._previous else original(*args, **kwargs)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: object = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        *,
        scale: float | None = None,
        low_precision_attention: bool = True,
        **options: Any,
    ) -> Tensor:
        if low_precision_attention is False:
            raise _NotOurs(NEEDS_FULL_PRECISION)
        if unknown := sorted(options.keys() - _HARMLESS_OPTIONS):
            raise _NotOurs(f"had the unknown option {unknown[0]}")
        if launch_problem(q.device):
            raise _NotOurs("were on a GPU that the kernels cannot run on")
        if {x.ndim for x in (q, k, v)} != {4 if skip_reshape else 3} or k.shape != v.shape:
            raise _NotOurs("had inputs of unequal shapes")
        if (*q.shape[:-2], q.shape[-1]) != (*k.shape[:-2], k.shape[-1]):
            raise _NotOurs("had inputs of unequal shapes")
        if not skip_reshape:
            q, k, v = (x.unflatten(2, (heads, x.shape[2] // heads)).transpose(1, 2) for x in (q, k, v))
        if q.shape[3] not in HEAD_DIMS:
            raise _NotOurs(f"had heads of {q.shape[3]}, not of 64 or 128")
        if min(q.shape[2], k.shape[2]) < self._min_tokens or not len(q):
            raise _NotOurs("were below min_tokens")
        if q.dtype not in DTYPES or not q.dtype == k.dtype == v.dtype or (scale is not None and scale <= 0):
            raise _NotOurs("had an unusual data type or scale")
        if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
            raise _NotOurs("were part of training")
        key_mask = None if mask is None else _key_mask(mask, len(q), k.shape[2])
        if fault := fault_of(ops := operations_for(q.device), q.device, check_for(q, key_mask)):
            if self._by_name:
                raise KernelFault(fault)
            warn(f"QuickDiT goes on with ComfyUI's own attention, because {fault}. Update your GPU driver.")
            raise _NotOurs("needed a kernel that failed its self-check")
        out = attend_in_groups(ops, q, k, v, key_mask, scale, None, not skip_output_reshape, at_least=RECLAIMABLE)
        return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def override_attention(patcher: Any, min_tokens: int = MIN_TOKENS, by_name: bool = True) -> None:
    options = patcher.model_options.setdefault("transformer_options", {})
    options[SLOT] = AttentionOverride(options.get(SLOT), min_tokens, by_name)
    options[SLOT].calls.watch(patcher)
