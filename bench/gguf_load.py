"""A Q4_K GGUF file of Qwen-Image-2.1, loaded in a fresh process and raced beside `int8` from safetensors, as JSON."""

import json
import sys
from functools import partial
from pathlib import Path

import torch

from ..engine.doctor.clock import race_ms, timed_ms
from ..engine.doctor.tables import Row
from ..engine.qwen_image21.benchmark.workloads import WORKLOADS, Job
from ..engine.qwen_image21.denoiser import Denoiser
from ..engine.qwen_image21.loading import load_denoiser
from ..engine.qwen_image21.model import Model
from ..tests.support.measures import GIB
from .measure import private_ram_gib, sampled_peak


def load_and_race(gguf: Path, safetensors: Path) -> list[Row]:
    """The GGUF file goes first, so its figures include starting CUDA, and compiling and checking the kernels."""
    loaded, rows = dict[Path, Denoiser](), dict[Path, Row]()

    def load(path: Path) -> None:
        loaded[path] = load_denoiser(path)

    for path in (gguf, safetensors):
        with sampled_peak(private_ram_gib) as peak:
            load_ms = timed_ms(partial(load, path))
        rows[path] = {
            "file": path.name,
            "file_gib": path.stat().st_size / GIB,
            "precision": loaded[path].selection.precision.NAME,
            "ready_s": load_ms / 1e3,
            "private_ram_gib": peak[0],
            "on_device_gib": loaded[path].weights.resident_bytes / GIB,
        }
    steps = {}
    for path, denoiser in loaded.items():
        job, model = Job(WORKLOADS[0], denoiser.config, denoiser.device), Model(denoiser)
        steps[path.name] = partial(job.step, model, job.prefill(model))
        rows[path]["finite"] = bool(steps[path.name]().isfinite().all())
    step_ms = race_ms(steps)
    return [row | {"step_ms": step_ms[path.name]} for path, row in rows.items()]


if __name__ == "__main__":
    with torch.inference_mode():
        print(json.dumps(load_and_race(Path(sys.argv[1]), Path(sys.argv[2]))))
