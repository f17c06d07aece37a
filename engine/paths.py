"""From what the user asked for, what the file holds and what the GPU proves, to the path that runs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..kernels.formats import FORMAT_OF_PRECISION
from ..kernels.gpu import Tuning, name_of
from ..kernels.operations import Operations
from ..kernels.selfcheck import Check, KernelFault, Use, attention_check, checks_of, fault_of

PRECISIONS = ("auto", "exact", *FORMAT_OF_PRECISION)
ATTENTIONS = ("auto", "exact", "8bit")
# Under `auto`, what takes over from a precision that fails its self-check. Each holds the same weights, or nearly.
NEXT = {"int4-a4": "int4", "int4": "int8", "mxfp8": "int8", "int8": "exact"}


class Choices(NamedTuple):
    precision: str = "auto"
    attention: str = "auto"


class Path(NamedTuple):
    precision: str
    attention: str
    reason: str  # for the precision that was tried first
    notices: list[str]  # each way in which it is not what one would expect


def parse_choices(precision: str, attention: str) -> Choices:
    def parse(name: str, value: str, choices: Sequence[str]) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        return choice

    return Choices(parse("precision", precision, PRECISIONS), parse("attention", attention, ATTENTIONS))


def planned_path(choices: Choices, own: str | None, tuning: Tuning, place: str = "this GPU") -> Path:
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
    return Path(precision, attention, reason, notices)


def proven_path(
    choices: Choices,
    own: str | None,
    ops: Operations,
    device: torch.device,
    dtype: torch.dtype,
    uses: Sequence[Use],
) -> Path:
    """Raises KernelFault if a path that was asked for by name fails its self-check."""
    precision, attention, reason, notices = planned_path(choices, own, ops.tuning, name_of(device))

    def fails(checks: Sequence[Check], choice: str, instead: str) -> bool:
        fault = next(filter(None, (fault_of(ops, device, check) for check in checks)), None)
        if fault and choice != "auto":
            raise KernelFault(f"QuickDiT cannot run {choice}: {fault}. Choose 'auto', or run `quickdit doctor`")
        if fault:
            notices.append(f"{fault}. QuickDiT goes on with {instead}")
        return bool(fault)

    while precision != "exact":
        checks = checks_of(FORMAT_OF_PRECISION[precision].kernels(ops.tuning), dtype, uses)
        if not fails(checks, choices.precision, NEXT[precision]):
            break
        precision = NEXT[precision]
    if attention == "8bit" and fails([attention_check(dtype)], choices.attention, "exact attention"):
        attention = "exact"
    return Path(precision, attention, reason, notices)
