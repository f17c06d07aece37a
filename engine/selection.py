"""From what the user asked for, what the file holds and what the GPU proves, to the selection that runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..kernels.gpu import CPU, Tuning, name_of
from ..kernels.operations import Operations, launch_problem, twins
from ..kernels.selfcheck import Check, KernelFault, Use, attention_check, fault_of, rope_check
from .formats import DEFAULT, PRECISIONS
from .formats.precision import Precision

PRECISION_CHOICES, ATTENTION_CHOICES = ("auto", *PRECISIONS, "fastest"), ("auto", "exact", "8bit")
COMPUTE_DTYPES = (torch.bfloat16, torch.float32)


class Choices(NamedTuple):
    precision: str = "auto"
    attention: str = "auto"

    @property
    def names_precision(self) -> bool:
        """If not, a kernel's failure leads to another precision, and not to an error."""
        return self.precision in PRECISIONS

    def on(self, device: torch.device) -> "Choices":
        """Where the kernels cannot run, none is the fastest."""
        return self._replace(precision="auto") if self.precision == "fastest" and launch_problem(device) else self


class Selection(NamedTuple):
    precision: Precision
    attention: str
    reason: str  # for the precision that was tried first
    notices: list[str]  # each way in which it is not what one would expect
    torch_rope: bool = False  # the RoPE kernel failed its self-check

    def applied_to(self, ops: Operations) -> Operations:
        return replace(ops, norm_rope_=twins(ops.tuning).norm_rope_) if self.torch_rope else ops


def parse_choices(precision: str, attention: str) -> Choices:
    def parse(name: str, value: str, choices: Sequence[str]) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        return choice

    return Choices(parse("precision", precision, PRECISION_CHOICES), parse("attention", attention, ATTENTION_CHOICES))


def planned_selection(choices: Choices, own: Precision | None, tuning: Tuning, gpu: str = "this GPU") -> Selection:
    """If every kernel passes. `own` is the precision that the file holds, if any."""
    if choices.names_precision:
        wanted, reason = PRECISIONS[choices.precision], f"You chose {choices.precision}."
    elif choices.precision == "fastest":
        wanted = next((x for x in PRECISIONS.values() if x.is_fastest_on(tuning) and tuning != CPU), DEFAULT)
        reason = f"fastest is {wanted.NAME} on {gpu}."
    elif own:
        wanted, reason = own, f"The file is stored as {own.NAME}, so auto keeps that where it can."
    else:
        wanted, reason = (
            DEFAULT,
            f"auto takes {DEFAULT.NAME}, unless the file is stored in another of these precisions.",
        )
    precision, notice = wanted.runs_as(tuning, wanted is own, gpu)
    attention = choices.attention if choices.attention != "auto" else "8bit" if precision.QUANTIZES else "exact"
    return Selection(precision, attention, reason, [notice] if notice else [])


def attention_checks(dtype: torch.dtype, has_rope: bool) -> list[Check]:
    """A prefill attends from floats, also where a step's attention does the norm and RoPE."""
    return [attention_check(dtype, rope=rope) for rope in sorted({False, has_rope})]


def checked_selection(
    choices: Choices,
    own: Precision | None,
    ops: Operations,
    device: torch.device,
    dtype: torch.dtype,
    uses: Sequence[Use],
    has_rope: bool = False,
) -> Selection:
    """Raises KernelFault if what was asked for by name fails its self-check.

    has_rope: the model's norm and RoPE are ours too.
    """
    choices = choices.on(device)
    precision, attention, reason, notices, _ = planned_selection(choices, own, ops.tuning, name_of(device))

    def fails(checks: Sequence[Check], choice: str, instead: str) -> bool:
        fault = next(filter(None, (fault_of(ops, device, check) for check in checks)), None)
        if fault and choice not in ("auto", "fastest"):
            raise KernelFault(f"QuickDiT cannot run {choice}: {fault}. Choose auto to go on without that kernel.")
        if fault:
            notices.append(f"QuickDiT goes on with {instead}, because {fault}. Update your GPU driver.")
        return bool(fault)

    torch_rope = has_rope and fails([rope_check(dtype)], choices.precision, "the PyTorch version of one kernel")
    while precision.QUANTIZES:
        if (problem := ops.missing_triton(precision.kernels(ops.tuning))) and choices.names_precision:
            notices.append(f"QuickDiT runs {precision.NAME} on slow PyTorch operations, because {problem}")
        elif problem:
            notices.append(
                f"QuickDiT runs {precision.NAME} as {DEFAULT.NAME}, which may take more memory, because {problem}"
            )
            precision = DEFAULT
        instead = DEFAULT if choices.precision == "fastest" and precision is not DEFAULT else precision.FALLBACK
        if not fails(precision.checks(ops.tuning, dtype, uses), choices.precision, instead.NAME):
            break
        precision = instead
    if attention == "8bit" and fails(attention_checks(dtype, has_rope), choices.attention, "exact attention"):
        attention = "exact"
    return Selection(precision, attention, reason, notices, torch_rope)


def default_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def warn_of_slow_operations(device: torch.device, warn: Callable[[str], None]) -> None:
    if problem := launch_problem(device):
        warn(f"QuickDiT runs on slow PyTorch operations, because its kernels cannot run here: {problem}")
