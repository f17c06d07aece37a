"""The full model under caps on its VRAM, and its prefix cache. In a process of its own; prints its tables as JSON."""

import json
import math
import statistics
import sys
from functools import partial
from pathlib import Path

import torch

from ..engine.doctor.clock import median_ms, timed_ms
from ..engine.doctor.tables import Row
from ..engine.qwen_image21.attention import Attending
from ..engine.qwen_image21.benchmark.workloads import WORKLOADS, Job, Workload
from ..engine.qwen_image21.config import Config
from ..engine.qwen_image21.loading import load_denoiser
from ..engine.qwen_image21.model import Model
from ..engine.qwen_image21.prefix_cache import PrefixCache
from ..tests.support.measures import GIB, vram_cap
from .measure import streamed_bytes

DEVICE, CONFIG = torch.device("cuda", 0), Config()
CASES = [
    ("int8", WORKLOADS[0], 4),
    ("int8", WORKLOADS[0], 5.5),  # where copies and compute take about as long
    ("int4", WORKLOADS[2], 7),
    ("int8", Workload("1024² + 10 references", 64, 10), 10),
]
_median_ms = partial(median_ms, runs=5)


def _copy_ms(nbytes: int) -> float:
    """Of that many bytes from pinned RAM, with nothing else running."""
    source = torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True)
    return _median_ms(partial(torch.empty_like(source, device=DEVICE).copy_, source)) * nbytes / len(source)


def _under_a_cap(precision: str, workload: Workload, cap_gib: float, path: Path) -> Row:
    job = Job(workload, CONFIG, DEVICE)
    with vram_cap(cap_gib):
        torch.cuda.reset_peak_memory_stats()
        model = Model(load_denoiser(path, precision))
        prefix = job.prefill(model)
        capped, capped_ms = job.step(model, prefix), _median_ms(partial(job.step, model, prefix))
        peak = torch.cuda.max_memory_reserved() / GIB
    streamed = streamed_bytes(prefix)
    del prefix
    prefix = job.prefill(model)  # which brings the weights back
    if streamed_bytes(prefix):
        raise SystemExit("Without a cap, all must fit")
    compute_ms, copy_ms = _median_ms(partial(job.step, model, prefix)), _copy_ms(streamed)
    return {
        "job": f"{precision}, {workload.name}",
        "cap_gib": cap_gib,
        "reserved_gib": peak,
        "same_bits": torch.equal(job.step(model, prefix), capped),
        "streamed_gib": streamed / GIB,
        "step_ms": capped_ms,
        "compute_ms": compute_ms,
        "copies_ms": copy_ms,
        "to_the_longer": capped_ms / max(compute_ms, copy_ms),
    }


def _cache(path: Path) -> list[Row]:
    """With two references. Each search is for a copy of the prompt, among eight of its size."""
    job, cache, attending = Job(WORKLOADS[1], CONFIG, DEVICE), PrefixCache(load_denoiser(path)), Attending("8bit")
    for other in range(8):
        prompt = job.prompt(CONFIG)
        prompt.references[1][-1, -1, -1] += other
        cache.prefix_for(prompt, attending, lambda: math.inf, lambda: None)

    def search_ms(is_new_job: bool) -> float:
        (cache.end_job if is_new_job else cache.next_step)()
        return timed_ms(partial(cache.prefix_for, job.prompt(CONFIG), attending, lambda: math.inf, lambda: None))

    oldest_ms = search_ms(True)
    first_ms, later_ms = (statistics.median(search_ms(is_new_job) for _ in range(21)) for is_new_job in (True, False))
    stock_bytes = CONFIG.blocks * 2 * prompt.tokens * CONFIG.width * 2  # keys and values in bf16
    sizes = {"entry_gib": cache.nbytes / 8 / GIB, "to_stocks_bytes": cache.nbytes / 8 / stock_bytes}
    times = {"first_step_ms": first_ms, "oldest_of_8_ms": oldest_ms, "later_step_ms": later_ms}
    return [times | sizes | {"prefills": cache.prefills}]


if __name__ == "__main__":
    paths = {"int4": Path(sys.argv[1]), "int8": Path(sys.argv[2])}
    with torch.inference_mode():
        capped = [_under_a_cap(*case, paths[case[0]]) for case in CASES]
        print(json.dumps({"small cards": capped, "the prefix cache": _cache(paths["int8"])}))
