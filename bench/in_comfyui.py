"""Times whole KSampler jobs in a real ComfyUI, on the tests' stand-in for the text encoder."""

import tempfile
from pathlib import Path
from typing import Any

from ..engine.files.hashes import sha256_of
from ..engine.qwen_image21.config import Config
from ..tests.support import workflows
from ..tests.support.host import Host
from .measure import Row, peak_ram_gib
from .random_weights import random_lora, write
from .workloads import WORKLOADS

STEPS = 25
LORA, RANK = "lora.safetensors", 64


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
        ("bf16 file, never hashed", bf16_path, None),
        (f"a rank-{RANK} LoRA is added", bf16_path, 1.0),
        ("its strength changes", bf16_path, 0.5),
    ]
    workload, pins, rows = WORKLOADS[0], {int8_path: sha256_of(int8_path), bf16_path: ""}, []
    with tempfile.TemporaryDirectory() as base, Host(Path(base)) as host:
        write(random_lora(config, RANK), host.base / "models" / "loras" / LORA)
        for path in pins:
            (host.models / path.name).symlink_to(path)
        for seed, (name, path, strength) in enumerate(jobs):
            sampling = {"text": workload.text, "side": 16 * workload.side, "steps": STEPS, "seed": seed}
            graph = workflows.sample_file(path.name, config.context_dim, sha256=pins[path], **sampling)
            if strength:
                graph = workflows.through(graph, "LoraLoaderModelOnly", lora_name=LORA, strength_model=strength)
            result = host.run(graph)
            if result.error or result.warnings or not result.latent().isfinite().all():
                raise SystemExit(f"ComfyUI's job failed: {result.error or result.warnings}\n{result.log}")
            figures = {"step_ms": _step_ms(result), "peak_ram_gib": peak_ram_gib(host.pid), "job_s": result.seconds}
            rows.append({"job": name, **figures})
    warm = min(row["job_s"] for row in rows)
    return [row | {"extra_s": row["job_s"] - warm} for row in rows]
