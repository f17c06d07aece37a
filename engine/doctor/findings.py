"""The machine, each kernel's self-check, and what each precision would do here."""

import platform
import subprocess
import time
from importlib import metadata
from typing import Any

import torch

from ...kernels.formats import FORMAT_OF_PRECISION
from ...kernels.gemm import Epilogue
from ...kernels.gpu import generation_of, name_of
from ...kernels.operations import Operations, launch_problem, operations_for
from ...kernels.selfcheck import KernelFault, Use, attention_check, checks_of, fault_of
from ..paths import PRECISIONS, Choices, planned_path, proven_path
from ..qwen_image21.config import Config

PACKAGES = ("quickdit", "triton", "triton-windows", "cuda-bindings", "comfy-kitchen", "safetensors")
USES = [*Config().uses, Use(Epilogue.BIASED, Config().width, file_order=True)]  # the last is LTX's


def _driver() -> str:
    try:
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=20).partition("\n")[0].strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown, as nvidia-smi does not run"


def machine(device: torch.device) -> dict[str, str]:
    facts = {"gpu": "none", "driver": "none"} if device.type == "cpu" else {"gpu": name_of(device), "driver": _driver()}
    if device.type == "cuda":
        facts["generation"] = f"sm_{generation_of(device)}"
        facts["vram"] = f"{torch.cuda.get_device_properties(device).total_memory / 2**30:.1f} GiB"
    facts |= {"system": platform.platform(), "python": platform.python_version(), "torch": str(torch.__version__)}
    facts["cuda"] = torch.version.cuda or "none"
    return facts | {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}


def _kernels(ops: Operations, device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
    used = [planned_path(Choices(precision), None, ops.tuning).precision for precision in FORMAT_OF_PRECISION]
    checks = [c for name in used for c in checks_of(FORMAT_OF_PRECISION[name].kernels(ops.tuning), dtype, USES)]
    attentions = [attention_check(dtype), attention_check(dtype, 64, masked=True)]
    results = []
    for check in [*sorted(dict.fromkeys(checks), key=lambda check: check.kernel), *attentions]:
        start, fault = time.perf_counter(), fault_of(ops, device, check)
        seconds = round(time.perf_counter() - start, 3)
        results.append({"kernel": str(check), "passed": not fault, "fault": fault, "seconds": seconds})
    return results


def _outcome(choices: Choices, ops: Operations, device: torch.device, dtype: torch.dtype) -> str:
    try:
        path = proven_path(choices, None, ops, device, dtype, Config().uses)
    except KernelFault as fault:
        return str(fault)
    kernels = ["torch"] if path.precision == "exact" else FORMAT_OF_PRECISION[path.precision].kernels(ops.tuning)
    runs = f"runs as {path.precision} ({', '.join(kernels)}), with {path.attention} attention"
    return ". ".join([runs, *[path.reason] * (choices.precision == "auto"), *path.notices])


def examine(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """`ok` is false if a kernel fails, or if there is a GPU that they cannot run on."""
    ops, problem = operations_for(device), launch_problem(device)
    kernels = _kernels(ops, device, dtype)
    return {
        "ok": not problem and all(result["passed"] for result in kernels),
        "machine": machine(device),
        "operations": f"{ops.name} on {name_of(device)}" + (f". The kernels cannot run: {problem}" if problem else ""),
        "kernels": kernels,
        "precisions": {precision: _outcome(Choices(precision), ops, device, dtype) for precision in PRECISIONS},
    }


def as_text(findings: dict[str, Any], further_sections: dict[str, list[str]]) -> str:
    checks = [result["fault"] or f"{result['kernel']} passed" for result in findings["kernels"]]
    sections = {
        "Machine": [f"{name}: {value}" for name, value in findings["machine"].items()],
        "Self-check": [findings["operations"], *checks],
        "Precisions": [f"{name}: {outcome}" for name, outcome in findings["precisions"].items()],
        **further_sections,
    }
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items())
