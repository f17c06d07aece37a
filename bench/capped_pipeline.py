"""Whole pictures as `generate --model` draws them on an 8 GiB card. In its own process; prints its rows as JSON."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ..engine.doctor.clock import now_ms
from ..engine.doctor.tables import Row
from ..pipeline.jobs import Job
from ..pipeline.pictures import record_of
from ..pipeline.recipe import Recipe, pinned_file, pinned_pipeline
from ..pipeline.worker import Task, Worker
from ..tests.support.measures import GIB, vram_cap
from .measure import peak_ram_gib, private_ram_gib, sampled_peak

CAP_GIB = 8 - 0.75  # the rest is for CUDA's context, which torch's allocator does not count
HAS_GPU = torch.cuda.is_available()  # a CPU can only rehearse


def _measured(work: Callable[[], Any]) -> tuple[Any, Row]:
    """`peak_ram_gib` is of the whole process so far, with the mapped files."""
    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
    with sampled_peak(private_ram_gib) as private:
        start, result, end = now_ms(), work(), now_ms()
    vram = {"cap_gib": CAP_GIB, "reserved_gib": torch.cuda.max_memory_reserved() / GIB} if HAS_GPU else {}
    return result, {"s": (end - start) / 1e3, **vram, "private_ram_gib": private[0], "peak_ram_gib": peak_ram_gib()}


def _rows(recipe: Recipe, side: int, folder: Path) -> Iterator[Row]:
    worker, finite = Worker(recipe), list[bool]()
    renderer, figures = _measured(lambda: worker.renderer)
    yield {"job": "loading", **figures, **dict.fromkeys(["precision", "tiled_vae", "finite", "fault"])}
    # A picture's bytes would hide a NaN.
    renderer._pipe.vae.decoder.register_forward_hook(lambda _, __, pixels: finite.append(bool(pixels.isfinite().all())))
    Image.effect_noise((side, side), 80).save(reference := folder / "reference.png")
    jobs = {"the first picture": (), "an edit": (reference,), "another picture": ()}
    for seed, (name, references) in enumerate(jobs.items()):
        finite.clear()
        job = Job(f"A lighthouse at dusk, as {name}", seed, (side, side), references, folder / f"{seed}.png")
        outcome, figures = _measured(partial(worker.attempt, Task.of(job, recipe)))
        job.output.write_bytes(outcome.picture or b"")
        ran = (record_of(job.output) or {}).get("ran", {})
        facts = {fact: ran.get(fact) for fact in ("precision", "tiled_vae")}
        yield {"job": name, **figures, **facts, "finite": all(finite) if finite else None, "fault": outcome.fault}


def under_a_cap(pipeline: Path, transformer: Path, side: int, steps: int) -> list[Row]:
    recipe = Recipe(pinned_file(transformer), "auto", "auto", steps, pinned_pipeline(pipeline))
    with vram_cap(CAP_GIB) if HAS_GPU else nullcontext(), tempfile.TemporaryDirectory() as folder:
        return list(_rows(recipe, side, Path(folder)))


if __name__ == "__main__":
    print(json.dumps(under_a_cap(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))))
