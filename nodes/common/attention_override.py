"""8-bit attention in ComfyUI's slot for an attention override."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...kernels.attention.grouped import attend_in_groups, check_for
from ...kernels.attention.workspace import HEAD_DIMS
from ...kernels.common.uncompiled import uncompiled
from ...kernels.operations import DTYPES, launch_problem, operations_for
from ...kernels.selfcheck import KernelFault, fault_of
from .call_counts import CallCounts
from .messages import warn

SLOT = "optimized_attention_override"
MIN_TOKENS = 0  # the default, which stands for the value in the GPU's table
RECLAIMABLE = 256 << 20  # bytes. With dynamic VRAM, memory that looks taken is given up on demand
MASKED_OUT = -1e4  # in an additive mask
NEEDS_FULL_PRECISION = (
    "were marked by the model as needing full precision, as LTX does when a guide has a mask or a strength other than "
    "1, and Wan for the attention to its start image"
)
KEPT_BY_ANOTHER = "were run by another node's attention"
# They ask for nothing that we would not do: sums are in fp32 anyway, and unequal head counts show in the shapes.
_HARMLESS_OPTIONS = {"transformer_options", "_inside_attn_wrapper", "enable_gqa", "preferred_attention"}
# A call that we pass on may come by again, through another node's override. It is then neither taken nor counted.
_passing_on = ContextVar("passing_on", default=False)
Attention = Callable[..., Tensor]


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
    def __init__(self, previous: Attention | None, min_tokens: int, by_name: bool = True) -> None:
        """A variant that fails its self-check stops the job if 8-bit attention was asked for `by_name`."""
        self._by_name = by_name
        self._previous: Any = previous._previous if isinstance(previous, AttentionOverride) else previous
        self._min_tokens, self.calls = min_tokens, CallCounts("attention")

    @uncompiled  # with the counts, each of whose values would be compiled anew
    def __call__(self, original: Attention, *args: Any, **kwargs: Any) -> Tensor:
        return self.attend_or(partial(self._previous, original) if self._previous else original, *args, **kwargs)

    @uncompiled
    def attend_or(self, otherwise: Attention, *args: Any, **kwargs: Any) -> Tensor:
        if _passing_on.get():
            return otherwise(*args, **kwargs)
        try:
            out = self._attend(*args, **kwargs)
        except _NotOurs as reason:
            self.calls.passed_on[str(reason)] += 1
        else:
            self.calls.taken += 1
            return out
        before = _passing_on.set(True)
        try:
            return otherwise(*args, **kwargs)
        finally:
            _passing_on.reset(before)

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
        ops = operations_for(q.device)
        if min(q.shape[2], k.shape[2]) < (least := self._min_tokens or ops.tuning.min_tokens) or not len(q):
            raise _NotOurs("were below min_tokens" + ("" if self._min_tokens else f", which is {least:,} on this GPU"))
        if q.dtype not in DTYPES or not q.dtype == k.dtype == v.dtype or (scale is not None and scale <= 0):
            raise _NotOurs("had an unusual data type or scale")
        if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
            raise _NotOurs("were part of training")
        key_mask = None if mask is None else _key_mask(mask, len(q), k.shape[2])
        if fault := fault_of(ops, q.device, check_for(q, key_mask)):
            if self._by_name:
                raise KernelFault(fault)
            warn(f"QuickDiT goes on with ComfyUI's own attention, because {fault}. Update your GPU driver.")
            raise _NotOurs("needed a kernel that failed its self-check")
        out = attend_in_groups(ops, q, k, v, key_mask, scale, None, not skip_output_reshape, at_least=RECLAIMABLE)
        return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


class LaterOverride:
    """Another node's override, which took the slot from ours. It gets every call first.

    It declines one either to the override before it, which is ours, or to ComfyUI's attention, in whose place it is
    given ours. One that replaces attention outright does neither, and keeps its calls.
    """

    def __init__(self, theirs: Attention, ours: AttentionOverride) -> None:
        update_wrapper(self, theirs)  # a newer ComfyUI looks for its `container_function`
        self._theirs, self._ours = theirs, ours

    @uncompiled
    def __call__(self, original: Attention, *args: Any, **kwargs: Any) -> Tensor:
        calls, declined = self._ours.calls, update_wrapper(partial(self._ours.attend_or, original), original)
        before = calls.total
        out = self._theirs(declined, *args, **kwargs)
        if calls.total == before and not _passing_on.get():
            calls.passed_on[KEPT_BY_ANOTHER] += 1
        return out


def _share_the_slot(
    ours: AttentionOverride,
    apply_model: Any,
    x: Tensor,
    t: Tensor,
    c_concat: Tensor | None,
    c_crossattn: Tensor | None,
    control: object,
    transformer_options: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """On every call of the model, since Model Sparse Attention takes the slot anew while a job runs."""
    if (theirs := transformer_options.get(SLOT)) not in (None, ours):
        transformer_options = transformer_options | {SLOT: LaterOverride(theirs, ours)}
    return apply_model(x, t, c_concat, c_crossattn, control, transformer_options, *args, **kwargs)


def override_attention(patcher: Any, min_tokens: int = MIN_TOKENS, by_name: bool = True) -> None:
    options = patcher.model_options.setdefault("transformer_options", {})
    options[SLOT] = AttentionOverride(options.get(SLOT), min_tokens, by_name)
    options[SLOT].calls.watch(patcher)
    patcher.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, __name__)
    patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, __name__, partial(_share_the_slot, options[SLOT]))
