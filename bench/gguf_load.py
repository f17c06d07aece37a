"""A Q4_K GGUF file of Qwen-Image-2.1, loaded in a fresh process and raced beside `int8` from safetensors, as JSON."""

import json
import sys
import threading
from collections.abc import Callable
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

SAMPLE_SECONDS = 0.01


def private_bytes() -> int:
    """Linux only. Some sandboxes give no RssAnon, and then all of the resident memory counts."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status.get("RssAnon", status["VmRSS"]).split()[0]) * 1024


def with_peak_ram(work: Callable[[], float]) -> tuple[float, int]:
    """Its result, and the most private RAM that the whole process had meanwhile."""
    samples, done = [private_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(SAMPLE_SECONDS):
            samples.append(private_bytes())

    (sampler := threading.Thread(target=sample)).start()
    try:
        return work(), max(*samples, private_bytes())
    finally:
        done.set()
        sampler.join()


def load_and_race(gguf: Path, safetensors: Path) -> list[Row]:
    """The GGUF file goes first, so its figures include starting CUDA, and compiling and checking the kernels."""
    loaded, rows = dict[Path, Denoiser](), dict[Path, Row]()
    for path in (gguf, safetensors):
        before = private_bytes()
        load_ms, peak = with_peak_ram(partial(timed_ms, lambda: loaded.update({path: load_denoiser(path)})))  # noqa: B023
        rows[path] = {
            "file": path.name,
            "file_gib": path.stat().st_size / GIB,
            "precision": loaded[path].selection.precision.NAME,
            "ready_s": load_ms / 1e3,
            "ram_before_gib": before / GIB,
            "peak_ram_gib": peak / GIB,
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
