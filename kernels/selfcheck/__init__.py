"""Before its first use in a process, a kernel must give answers that were worked out by hand.

It is the loaded kernel that answers, since a driver can change code as it loads it. No switch overrides a failure.
"""

from collections.abc import Iterable, Sequence
from functools import cache

import torch

from ..gpu import LONG_SUM, name_of, running_on
from ..operations import Operations
from . import attention, gemm, quantizers
from .answers import Check, Use, diagnose

_ASKERS = {"attention": attention} | {kernel: asker for asker in (gemm, quantizers) for kernel in asker.RUNNERS}


class KernelFault(RuntimeError):
    pass


def checks_of(kernels: Sequence[str], dtype: torch.dtype, uses: Iterable[Use]) -> list[Check]:
    """For layers that run on a format's kernels."""

    def check(name: str, use: Use) -> Check:
        if name.endswith("gemm"):
            return Check(name, dtype, use.epilogue, ragged=use.ragged, long=name == "fp8_gemm" and use.width > LONG_SUM)
        if name.startswith("expand"):
            return Check(name, torch.float32)
        # Expanded weights are in the files' order too.
        file_order = name == "rotate_quantize" and (use.file_order or kernels[0].startswith("expand"))
        return Check(name, dtype, width=use.width, modulated=use.modulated, file_order=file_order)

    return list(dict.fromkeys(check(name, use) for use in uses for name in kernels))


def attention_check(dtype: torch.dtype, head_dim: int = 128, masked: bool = False) -> Check:
    return Check("attention", dtype, width=head_dim, masked=masked)


@cache
def fault_of(ops: Operations, device: torch.device, check: Check) -> str | None:
    """None if the kernel passes."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{check} has yet to be checked: run it once before capturing a CUDA graph")
    if (asker := _ASKERS.get(check.kernel)) is None:  # not a fault, from which `auto` would go on to another path
        raise ValueError(f"the self-check has no questions for the kernel {check.kernel!r}")
    try:
        with running_on(device), torch.device("cpu"):  # whatever the default device is
            fault = diagnose(asker.answers(ops, device, check))
    except torch.OutOfMemoryError:
        raise  # passing, so not to be remembered as the kernel's verdict
    except Exception as error:
        fault = f"it could not run ({type(error).__name__}: {error})"
    return fault and f"{check} failed its self-check on {name_of(device)}: {fault}"


def require(ops: Operations, device: torch.device, check: Check) -> None:
    if fault := fault_of(ops, device, check):
        raise KernelFault(fault)
