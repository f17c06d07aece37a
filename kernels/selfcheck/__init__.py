"""Before its first use in a process, a kernel must give answers that were worked out by hand.

It is the loaded kernel that answers, since a driver can change code as it loads it. No switch overrides a failure.
Once for a GPU, a GEMM and attention must also agree with their twins under full load.
"""

import logging
from collections.abc import Iterable, Sequence
from functools import cache

import torch

from ..gpu import has_lost_context, name_of, running_on
from ..operations import PROBES, Operations
from ..probes.answers import Check, Use, diagnose
from . import full_load, history

RESTART = "Restart ComfyUI, or the program that uses QuickDiT"


class KernelFault(RuntimeError):
    pass


def checks_of(kernels: Sequence[str], dtype: torch.dtype, uses: Iterable[Use]) -> list[Check]:
    """For layers that run on a precision's kernels."""
    return list(dict.fromkeys(PROBES[name].variant(Check(name, dtype), use) for use in uses for name in kernels))


def attention_check(dtype: torch.dtype, head_dim: int = 128, masked: bool = False, rope: bool = False) -> Check:
    return Check("attention", dtype, width=head_dim, masked=masked, rope=rope)


def rope_check(dtype: torch.dtype, head_dim: int = 128) -> Check:
    return Check("norm_rope", dtype, width=head_dim)


def has_crashed(ops: Operations, device: torch.device, check: Check) -> bool:
    """In any of its variants, since each try costs the user a restart."""
    return history.recall(ops, device, ("crashed", check.kernel))


def _ask(ops: Operations, device: torch.device, check: Check) -> str | None:
    probe = PROBES[check.kernel]
    with running_on(device), torch.device("cpu"):  # whatever the default device is
        if fault := diagnose(probe.answers(ops, device, check)):
            return fault
        if probe.under_load and history.is_kept(ops, device) and not history.recall(ops, device, check):
            try:
                if fault := full_load.fault_under_load(ops, device, check):
                    return fault
                history.record(ops, device, check)
            except full_load.NotChecked as reason:
                notice = "QuickDiT could not check %s with the GPU full, and will try after a restart: %s"
                logging.getLogger("quickdit").warning(notice, check, reason)
    return None


def _failed(device: torch.device, check: Check) -> str:
    return f"the kernel {check} failed its self-check on {name_of(device)}"


@cache
def fault_of(ops: Operations, device: torch.device, check: Check) -> str | None:
    """None if the kernel passes. Raises KernelFault if nothing can run on this GPU until the process restarts."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{check} has yet to be checked: run it once before capturing a CUDA graph")
    if check.kernel not in PROBES:  # not a fault, from which `auto` would go on to another precision
        raise ValueError(f"the self-check has no questions for the kernel {check.kernel!r}")
    if has_crashed(ops, device, check):
        cause = "it crashed CUDA when it was last tried, and only `quickdit doctor` tries it again"
        return f"{_failed(device, check)}: {cause}"
    return _run_check(ops, device, check)


def retry_crashed(ops: Operations, device: torch.device, checks: Sequence[Check]) -> None:
    """For variants of one kernel. The crash is forgotten only once all have run, in case one hangs the process."""
    for check in checks:
        _run_check(ops, device, check)
    history.record(ops, device, ("crashed", checks[0].kernel), False)
    fault_of.cache_clear()


def _run_check(ops: Operations, device: torch.device, check: Check) -> str | None:
    failed = _failed(device, check)
    if has_lost_context(device):  # asked first, so that the blame is not this kernel's
        raise KernelFault(f"{check} cannot be checked, because CUDA crashed earlier. {RESTART}")
    try:
        fault = _ask(ops, device, check)
    except torch.OutOfMemoryError:
        raise  # passing, so not to be remembered as the kernel's verdict
    except Exception as error:
        if has_lost_context(device):
            history.record(ops, device, ("crashed", check.kernel))
            cause = str(error).partition("\n")[0]
            advice = f"{RESTART}. After that, auto avoids this kernel"
            raise KernelFault(f"{failed}: it crashed CUDA ({cause}). {advice}") from error
        fault = f"it could not run ({type(error).__name__}: {error})"
    return fault and f"{failed}: {fault}"


def require(ops: Operations, device: torch.device, check: Check) -> None:
    if fault := fault_of(ops, device, check):
        raise KernelFault(fault)
