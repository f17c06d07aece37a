"""Many jobs in a real ComfyUI on a card with little VRAM left, in turn with another model."""

import json
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from ..engine.doctor.tables import Row
from ..engine.hub.hashes import sha256_of
from ..engine.qwen_image21.config import Config
from ..tests.support import workflows
from ..tests.support.comfyui import ComfyUI
from ..tests.support.measures import GIB
from ..tests.support.workflows import node, through

FREE_GIB, OTHER_MODEL_GIB, JOBS, STEPS = 8, 5, 50, 3
EDIT: dict[str, Any] = {"side": 1024, "references": [[64, 64]] * 2, "slots": [4, 10]}
KINDS: list[dict[str, Any]] = [
    EDIT,
    {"side": 512},
    {"side": 1280},
    {"side": 784, "cfg": 4.0},
    {"side": 1024, "references": [[45, 80]]},
]
INTERRUPTED_EVERY = 7


def _job(config: Config, name: str, evict: bool = False, steps: int = STEPS, **options: Any) -> dict:
    """The other model runs first, as a text encoder. With `evict`, a VAE takes all VRAM afterwards."""
    graph = workflows.sample_file(name, config.context_dim, text=120, steps=steps, **options)
    graph |= {"text": graph["positive"], "other": node("StandInOtherModel", gib=OTHER_MODEL_GIB)}
    graph["positive"] = node("StandInRunOther", conditioning=["text", 0], other=["other", 0])
    graph["measure"] = node("StandInLastJob", after=["sampler", 0])
    if evict:
        graph["evict"], graph["save"]["inputs"]["samples"] = node("StandInEvict", samples=["sampler", 0]), ["evict", 0]
    return graph


def _run_all(comfyui: Any, config: Config, name: str, free_before: int) -> Iterator[tuple[str, list[Row]]]:
    def memory(moment: str) -> Row:
        used = (free_before - torch.cuda.mem_get_info()[0]) / GIB
        return {"moment": moment, "vram_gib": used, "ram_gib": psutil.Process(comfyui.pid).memory_info().rss / GIB}

    moments, reuse = [memory("started")], []
    for seed, (what, evict) in enumerate(
        [("first", False), ("new seed", True), ("new seed, after an eviction", False)]
    ):
        result = comfyui.run(_job(config, name, evict, seed=seed, **EDIT))
        result.latent()
        facts = json.loads(re.findall(r"last job: (.*)", result.log)[0])
        reuse.append({"job": what, "job_s": result.seconds, "prefix": facts["prefix"], "weights": facts["weights"]})
    yield "reuse in ComfyUI", reuse

    first: dict[int, torch.Tensor] = {}
    finished = interrupted = equal = 0
    for number in range(1, JOBS + 1):
        kind, stops = number % len(KINDS), number % INTERRUPTED_EVERY == 0
        job = _job(config, name, number % 10 == 3, 200 if stops else STEPS, **KINDS[kind])
        result = comfyui.run(job, interrupt_at=("sampler", 1) if stops else None)
        interrupted += result.interrupted
        if not stops:
            finished += 1
            equal += torch.equal(first.setdefault(kind, result.latent()), result.latent())
        if number % 10 == 0:
            moments.append(memory(f"after job {number}"))
    failed = comfyui.run(through(_job(config, name, **EDIT), "StandInPatch", kind="out of memory"))
    is_right = torch.equal(comfyui.run(_job(config, name, **EDIT)).latent(), first[0])
    counts = {"finished": finished, "with_the_first_bits_of_their_kind": equal, "interrupted": interrupted}
    yield "50 jobs", [counts | {"forced_error": "memory" in failed.error, "next_job_is_right": is_right}]
    comfyui.request("/free", {"unload_models": True, "free_memory": True})
    time.sleep(6)  # it frees between jobs, and tells nobody when it is done
    yield "memory over those jobs", [*moments, memory("after /free")]


def soak(config: Config, int8_path: Path) -> Iterator[tuple[str, list[Row]]]:
    sha256_of(int8_path)
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - FREE_GIB * GIB, dtype=torch.uint8, device="cuda")
    free = torch.cuda.mem_get_info()[0]
    with tempfile.TemporaryDirectory() as base, ComfyUI(Path(base)) as comfyui:
        (comfyui.models / int8_path.name).symlink_to(int8_path)
        yield from _run_all(comfyui, config, int8_path.name, free)
    del ballast
    torch.cuda.empty_cache()
