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
from ..engine.qwen_image21.prefix_cache import MOST_ENTRIES
from ..tests.support import workflows
from ..tests.support.comfyui import ComfyUI
from ..tests.support.measures import GIB
from ..tests.support.workflows import node, through
from .measure import used_vram_gib

FREE_GIB, OTHER_MODEL_GIB, JOBS, STEPS = 8, 5, 1000, 3
# A large job and its turn with the other model take seconds, so they come once in a round, and the rest are small.
ROUND, INTERRUPTED_EVERY, NEW_PROMPT_EVERY = 125, 7, 5
EDIT: dict[str, Any] = {"side": 1024, "references": [[64, 64]] * 2, "slots": [4, 10]}
LARGE: list[dict[str, Any]] = [
    EDIT,
    {"side": 512},
    {"side": 1280, "evict": True},
    {"side": 784, "cfg": 4.0},
    {"side": 1024, "references": [[45, 80]]},
]
SMALL: list[dict[str, Any]] = [
    {"side": 256, "steps": 2},
    {"side": 400, "steps": 1, "cfg": 4.0},
    {"side": 512, "steps": 1},
    {"side": 256, "steps": 1, "references": [[15, 20]]},
]
INTERRUPTED: dict[str, Any] = {"steps": 200}  # so that it cannot end first


def _kind_of(number: int) -> dict[str, Any]:
    """A round ends with the large jobs. There are more prompts than the cache keeps, so it never stops dropping."""
    if (to_the_end := -number % ROUND) < len(LARGE):
        return LARGE[-1 - to_the_end]
    kind = SMALL[number % len(SMALL)] | {"in_turn": False}
    return kind if number % NEW_PROMPT_EVERY else kind | {"text": 20 + number // NEW_PROMPT_EVERY % (MOST_ENTRIES + 4)}


def _job(config: Config, name: str, evict: bool = False, in_turn: bool = True, **options: Any) -> dict:
    """With `in_turn`, the other model runs first, as a text encoder. With `evict`, a VAE takes all VRAM afterwards."""
    graph = workflows.sample_file(name, config.context_dim, **{"text": 120, "steps": STEPS} | options)
    graph["other"] = node("StandInOtherModel", gib=OTHER_MODEL_GIB)  # in every graph, so that ComfyUI keeps it
    if in_turn:
        graph["text"] = graph["positive"]
        graph["positive"] = node("StandInRunOther", conditioning=["text", 0], other=["other", 0])
    graph["measure"] = node("StandInLastJob", after=["sampler", 0])
    if evict:
        graph["evict"], graph["save"]["inputs"]["samples"] = node("StandInEvict", samples=["sampler", 0]), ["evict", 0]
    return graph


def _run_all(comfyui: Any, config: Config, name: str, vram_before: float) -> Iterator[tuple[str, list[Row]]]:
    def memory(moment: str) -> Row:
        ram = psutil.Process(comfyui.pid).memory_info().rss / GIB
        return {"moment": moment, "vram_gib": used_vram_gib() - vram_before, "ram_gib": ram}

    moments, reuse = [memory("started")], []
    for seed, (what, evict) in enumerate(
        [("first", False), ("new seed", True), ("new seed, after an eviction", False)]
    ):
        result = comfyui.run(_job(config, name, evict, seed=seed, **EDIT))
        result.latent()
        facts = json.loads(re.findall(r"last job: (.*)", result.log)[0])
        reuse.append({"job": what, "job_s": result.seconds, "prefix": facts["prefix"], "weights": facts["weights"]})
    yield "reuse in ComfyUI", reuse

    first: dict[str, torch.Tensor] = {}
    counts = dict.fromkeys(["finished", "with_the_first_bits_of_their_kind", "interrupted", "large", "evictions"], 0)
    start = time.perf_counter()
    for number in range(1, JOBS + 1):
        kind = _kind_of(number)
        counts["large"] += kind in LARGE
        if number % INTERRUPTED_EVERY == 0:
            long_job = _job(config, name, **kind | INTERRUPTED)
            counts["interrupted"] += comfyui.run(long_job, interrupt_at=("sampler", 1)).interrupted
        else:
            latent = comfyui.run(_job(config, name, **kind)).latent()
            counts["finished"] += 1
            counts["with_the_first_bits_of_their_kind"] += torch.equal(first.setdefault(str(kind), latent), latent)
            counts["evictions"] += "evict" in kind
        if number % ROUND == 0:
            moments.append(memory(f"after job {number:,}"))
    totals = {"kinds": len(first), "all_jobs_s": time.perf_counter() - start}
    failed = comfyui.run(through(_job(config, name, **EDIT), "StandInPatch", kind="out of memory"))
    is_right = torch.equal(comfyui.run(_job(config, name, **EDIT)).latent(), first[str(EDIT)])
    afterwards = {"forced_error": "memory" in failed.error, "next_job_is_right": is_right}
    yield f"{JOBS:,} jobs", [counts | totals | afterwards]
    comfyui.request("/free", {"unload_models": True, "free_memory": True})
    time.sleep(6)  # it frees between jobs, and tells nobody when it is done
    yield "memory over those jobs", [*moments, memory("after /free")]


def soak(config: Config, int8_path: Path) -> Iterator[tuple[str, list[Row]]]:
    sha256_of(int8_path)
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - FREE_GIB * GIB, dtype=torch.uint8, device="cuda")
    vram_before = used_vram_gib()
    with tempfile.TemporaryDirectory() as base, ComfyUI(Path(base)) as comfyui:
        (comfyui.models / int8_path.name).symlink_to(int8_path)
        yield from _run_all(comfyui, config, int8_path.name, vram_before)
    del ballast
    torch.cuda.empty_cache()
