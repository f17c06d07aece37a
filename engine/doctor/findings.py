"""The machine, each kernel's self-check, and what each precision would do here."""

import platform
import time
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import torch

from ...kernels.gemm import Epilogue
from ...kernels.gpu import driver_version, generation_of, has_lost_context, name_of
from ...kernels.operations import Operations, launch_problem, operations_for
from ...kernels.probes.answers import Check, Use
from ...kernels.selfcheck import KernelFault, attention_check, fault_of, has_crashed, retry_crashed, rope_check
from ..formats import QUANTIZED
from ..selection import PRECISION_CHOICES, Choices, attention_checks, checked_selection, planned_selection

PACKAGES = (
    "quickdit",
    "triton",
    "triton-windows",
    "cuda-bindings",
    "comfy-kitchen",
    "huggingface_hub",
    "safetensors",
    "gguf",
)
PROBLEMS = "Problems"
Sections = dict[str, list[str]]  # lines by title


def machine(device: torch.device) -> dict[str, str]:
    facts = {"gpu": "none", "driver": "none"}
    if device.type != "cpu":
        facts = {"gpu": name_of(device), "driver": driver_version()}
    if device.type == "cuda":
        facts["generation"] = f"sm_{generation_of(device)}"
        facts["vram"] = f"{torch.cuda.get_device_properties(device).total_memory / 2**30:.1f} GiB"
    facts |= {"system": platform.platform(), "python": platform.python_version(), "torch": str(torch.__version__)}
    facts["cuda"] = torch.version.cuda or "none"
    return facts | {name: metadata.version(name) for name in PACKAGES if any(metadata.distributions(name=name))}


def _checks(ops: Operations, dtype: torch.dtype, uses: Sequence[Use]) -> list[Check]:
    used = [planned_selection(Choices(precision), None, ops.tuning).precision for precision in QUANTIZED]
    uses = [*uses, Use(Epilogue.BIASED, uses[0].width, file_order=True)]  # as under ComfyUI's layers
    checks = [check for precision in used for check in precision.checks(ops.tuning, dtype, uses)]
    others = rope_check(dtype), *attention_checks(dtype, has_rope=True), attention_check(dtype, 64, masked=True)
    return [*sorted(dict.fromkeys(checks), key=lambda check: check.kernel), *others]


def _kernels(
    ops: Operations, device: torch.device, dtype: torch.dtype, uses: Sequence[Use], retry: bool
) -> list[dict[str, Any]]:
    """Those that crashed come last, since nothing can be checked after another crash."""
    results, checks = [], _checks(ops, dtype, uses)
    for check in sorted(checks, key=lambda check: has_crashed(ops, device, check)):
        start = time.perf_counter()
        try:
            if retry and has_crashed(ops, device, check) and not has_lost_context(device):
                retry_crashed(ops, device, [variant for variant in checks if variant.kernel == check.kernel])
            fault = fault_of(ops, device, check)
        except KernelFault as crash:
            fault = str(crash)
        seconds = round(time.perf_counter() - start, 3)
        results.append({"kernel": str(check), "passed": not fault, "fault": fault, "seconds": seconds})
    return results


def _outcome(choices: Choices, ops: Operations, device: torch.device, dtype: torch.dtype, uses: Sequence[Use]) -> str:
    try:
        selection = checked_selection(choices, None, ops, device, dtype, uses, has_rope=True)
    except KernelFault as fault:
        return str(fault)
    kernels = selection.precision.kernels(ops.tuning) or ["PyTorch"]
    runs = f"runs as {selection.precision.NAME} ({', '.join(kernels)}), with {selection.attention} attention."
    return " ".join([runs, *[selection.reason] * (not choices.names_precision), *selection.notices])


def examine(device: torch.device, dtype: torch.dtype, uses: Sequence[Use], retry: bool = False) -> dict[str, Any]:
    """`ok` is false if a kernel fails, or if there is a GPU that some cannot run on.

    retry: also run the kernels that crashed CUDA before, which may end this process's use of the GPU.
    """
    ops, facts = operations_for(device), machine(device)
    problem, kernels = launch_problem(device) or ops.missing_triton(), _kernels(ops, device, dtype, uses, retry)
    return {
        "ok": not problem and all(result["passed"] for result in kernels),
        "machine": facts,
        "operations": f"{ops.name} on {name_of(device)}" + (f". Kernels cannot run: {problem}" if problem else ""),
        "problem": problem,
        "kernels": kernels,
        "precisions": {
            precision: _outcome(Choices(precision), ops, device, dtype, uses) for precision in PRECISION_CHOICES
        },
    }


def sections_of(findings: dict[str, Any]) -> Sections:
    """What failed comes first, and may be empty."""
    faults = [result["fault"] for result in findings["kernels"] if result["fault"]]
    checks, problem = len(findings["kernels"]), findings["problem"]
    return {
        PROBLEMS: [*[f"Kernels cannot run: {problem}"] * bool(problem), *dict.fromkeys(faults)],
        "Machine": [
            *(f"{name}: {value}" for name, value in findings["machine"].items()),
            f"self-check: {checks - len(faults)} of {checks} passed, with {findings['operations']}",
        ],
        "Precisions": [f"{name}: {outcome}" for name, outcome in findings["precisions"].items()],
    }


def as_text(sections: Sections) -> str:
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)
