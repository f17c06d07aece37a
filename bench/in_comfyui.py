"""Times whole KSampler jobs in a real ComfyUI, on the tests' stand-in for the text encoder."""

import re
import tempfile
from pathlib import Path
from typing import Any

from ..engine.doctor.tables import Row
from ..engine.hub.hashes import sha256_of
from ..engine.qwen_image21.benchmark.workloads import WORKLOADS
from ..engine.qwen_image21.config import Config
from ..engine.selection import PRECISION_CHOICES
from ..tests.support import workflows
from ..tests.support.comfyui import ComfyUI
from ..tests.support.judge import describe
from ..tests.support.random_weights import random_lora, write
from .measure import empty_kernel_cache, peak_ram_gib

STEPS = 25
LORA, RANK, BYPASS = "lora.safetensors", 64, "as a bypass LoRA: "


def _step_ms(result: Any) -> float:
    """Between the sampler's first and last progress messages."""
    reports = zip(result.progress, result.progress_times, strict=True)
    (first, start), *_, (last, end) = [(done, time) for (_node, done, total), time in reports if total == STEPS]
    return (end - start) * 1e3 / (last - first)


def whole_jobs(config: Config, bf16_path: Path, int8_path: Path) -> list[Row]:
    """`extra_s` is what a job takes beyond one that only changes the seed."""
    jobs = [
        ("INT8 file, verified before; the process's first job", int8_path, None),
        ("new seed", int8_path, None),
        ("new seed", int8_path, None),
        (f"a rank-{RANK} LoRA is added", int8_path, 1.0),
        ("new seed", int8_path, 1.0),
        ("its strength changes", int8_path, 0.5),
        (f"{BYPASS}it is added", int8_path, 1.0),
        (f"{BYPASS}new seed", int8_path, 1.0),
        (f"{BYPASS}its strength changes", int8_path, 0.5),
        ("bf16 file, never hashed", bf16_path, None),
        (f"a rank-{RANK} LoRA is added", bf16_path, 1.0),
        ("its strength changes", bf16_path, 0.5),
    ]
    workload, pins, rows = WORKLOADS[0], {int8_path: sha256_of(int8_path), bf16_path: ""}, []
    with tempfile.TemporaryDirectory() as base, ComfyUI(Path(base)) as comfyui:
        write(random_lora(config, RANK), comfyui.base / "models" / "loras" / LORA)
        for path in pins:
            (comfyui.models / path.name).symlink_to(path)
        for seed, (name, path, strength) in enumerate(jobs):
            sampling = {"text": workload.text, "side": 16 * workload.side, "steps": STEPS, "seed": seed}
            graph = workflows.sample_file(path.name, config.context_dim, sha256=pins[path], **sampling)
            if strength:
                loader = "LoraLoaderBypassModelOnly" if name.startswith(BYPASS) else "LoraLoaderModelOnly"
                graph = workflows.through(graph, loader, lora_name=LORA, strength_model=strength)
            result = comfyui.run(graph)
            if result.error or result.warnings or not result.latent().isfinite().all():
                raise SystemExit(f"ComfyUI's job failed: {result.error or result.warnings}\n{result.log}")
            figures = {"step_ms": _step_ms(result), "peak_ram_gib": peak_ram_gib(comfyui.pid), "job_s": result.seconds}
            rows.append({"job": name, **figures})
    warm = min(row["job_s"] for row in rows)
    return [row | {"extra_s": row["job_s"] - warm} for row in rows]


def _finished(comfyui: Any, graph: dict[str, Any]) -> Any:
    if (result := comfyui.run(graph)).error:
        raise SystemExit(f"ComfyUI's job failed: {result.error}\n{result.log}")
    return result


def without_a_compiler(config: Config, int8_path: Path) -> list[Row]:
    """On the RTX path, with empty caches and no program on the path, as in ComfyUI's portable build."""

    def row(job: str, result: Any, outcome: str) -> Row:
        ran = "; ".join([*re.findall("QuickDiT opened .*?: (.*)", result.log), *result.warnings])
        return {"job": job, "ran": ran, "outcome": outcome, "job_s": result.seconds}

    workload, rows = WORKLOADS[1], []
    with tempfile.TemporaryDirectory() as base, empty_kernel_cache() as caches:
        empty = caches | {"PATH": f"{base}/PATH"}
        with ComfyUI(Path(base), environment={"CC": "/bin/false", "TRITON_OVERRIDE_ARCH": "sm86", **empty}) as comfyui:
            for precision in PRECISION_CHOICES:
                result = _finished(comfyui, workflows.demo("a red circle on a black background", precision))
                rows.append(row(f"the demo, {precision}", result, " ".join(describe(result.pictures()[0]))))
            (comfyui.models / int8_path.name).symlink_to(int8_path)
            sizes = {"text": workload.text, "side": 16 * workload.side, "references": [[workload.side] * 2] * 2}
            graph = workflows.sample_file(int8_path.name, config.context_dim, steps=STEPS, slots=[4, 10], **sizes)
            result = _finished(comfyui, graph)
            rows.append(row(f"INT8 file, {workload.name}", result, f"{_step_ms(result):.1f} ms a step"))
    return rows
