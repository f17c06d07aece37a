"""From what the user asked for, what the file holds and what the GPU proves, to the selection that runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..kernels.gpu import Tuning, name_of
from ..kernels.operations import Operations, twins
from ..kernels.selfcheck import Check, KernelFault, Use, attention_check, checks_of, fault_of, rope_check
from .formats import FORMAT_OF_PRECISION

PRECISIONS = ("auto", "exact", *FORMAT_OF_PRECISION)
ATTENTIONS = ("auto", "exact", "8bit")
# Under `auto`, what takes over from a precision that fails its self-check. Each holds the same weights, or nearly.
NEXT = {"int4-a4": "int4", "int4": "int8", "mxfp8": "int8", "int8": "exact"}


class Choices(NamedTuple):
    precision: str = "auto"
    attention: str = "auto"


class Selection(NamedTuple):
    precision: str
    attention: str
    reason: str  # for the precision that was tried first
    notices: list[str]  # each way in which it is not what one would expect
    torch_rope: bool = False  # the RoPE kernel failed its self-check

    def applied_to(self, ops: Operations) -> Operations:
        return replace(ops, norm_rope_=twins(ops.tuning).norm_rope_) if self.torch_rope else ops


def missing_triton(precision: str, ops: Operations) -> str | None:
    return ops.missing_triton() if precision != "exact" and FORMAT_OF_PRECISION[precision].NEEDS_TRITON else None


def parse_choices(precision: str, attention: str) -> Choices:
    def parse(name: str, value: str, choices: Sequence[str]) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        return choice

    return Choices(parse("precision", precision, PRECISIONS), parse("attention", attention, ATTENTIONS))


def planned_selection(choices: Choices, own: str | None, tuning: Tuning, place: str = "this GPU") -> Selection:
    """If every kernel passes. `own` is the precision that the file holds, if any."""
    precision, reason, notices = choices.precision, f"{choices.precision} was asked for by name", []
    if precision == "auto":
        precision = own or "int8"
        reason = f"{own} is the file's own format" if own else "auto takes a quantized file's own format, or else int8"
    if precision == "mxfp8" and not tuning.fast_fp8:
        precision = "int8"
        notices.append(f"QuickDiT runs mxfp8 as int8, which is faster on {place}")
    elif precision == "int4-a4" and not tuning.int4_stages:
        precision = "int4" if own == precision else precision  # the same codes, without an empty branch
        notices.append(f"QuickDiT runs int4-a4's weights with INT8 activations, since INT4 is only emulated on {place}")
    attention = choices.attention
    if attention == "auto":
        attention = "exact" if precision == "exact" else "8bit"
    return Selection(precision, attention, reason, notices)


def attention_checks(dtype: torch.dtype, has_rope: bool) -> list[Check]:
    """A prefill attends from floats, also where a step's attention does the norm and RoPE."""
    return [attention_check(dtype, rope=rope) for rope in sorted({False, has_rope})]


def checked_selection(
    choices: Choices,
    own: str | None,
    ops: Operations,
    device: torch.device,
    dtype: torch.dtype,
    uses: Sequence[Use],
    has_rope: bool = False,
) -> Selection:
    """Raises KernelFault if a selection that was asked for by name fails its self-check.

    has_rope: the model's norm and RoPE are ours too.
    """
    precision, attention, reason, notices, _ = planned_selection(choices, own, ops.tuning, name_of(device))

    def fails(checks: Sequence[Check], choice: str, instead: str) -> bool:
        fault = next(filter(None, (fault_of(ops, device, check) for check in checks)), None)
        if fault and choice != "auto":
            raise KernelFault(f"QuickDiT cannot run {choice}: {fault}. Choose 'auto', or run `quickdit doctor`")
        if fault:
            notices.append(f"{fault}. QuickDiT goes on with {instead}")
        return bool(fault)

    if problem := missing_triton(precision, ops):
        if choices.precision == "auto":
            notices.append(f"QuickDiT runs {precision} as int8, which takes more memory, because {problem}")
            precision = "int8"
        else:
            notices.append(f"QuickDiT runs {precision} on slow torch operations, because {problem}")
    torch_rope = has_rope and fails([rope_check(dtype)], choices.precision, "torch's RoPE")
    while precision != "exact":
        checks = checks_of(FORMAT_OF_PRECISION[precision].kernels(ops.tuning), dtype, uses)
        if not fails(checks, choices.precision, NEXT[precision]):
            break
        precision = NEXT[precision]
    if attention == "8bit" and fails(attention_checks(dtype, has_rope), choices.attention, "exact attention"):
        attention = "exact"
    return Selection(precision, attention, reason, notices, torch_rope)
