"""All the denoising of an edit that is queued again with a new seed. Stock prefills again, and we find the prefix."""

import math
from pathlib import Path

import torch

from ..engine.doctor.clock import race_ms
from ..engine.doctor.tables import Row
from ..engine.qwen_image21.attention import Attending
from ..engine.qwen_image21.benchmark.stock import Stock
from ..engine.qwen_image21.benchmark.workloads import Job, Workload
from ..engine.qwen_image21.config import Config
from ..engine.qwen_image21.loading import load_denoiser
from ..engine.qwen_image21.prefix_cache import PrefixCache
from .qwen import PEER

STEPS = 8


def edit_again(config: Config, stock: Stock, path: Path, workload: Workload, device: torch.device) -> list[Row]:
    denoiser = load_denoiser(path, "int8", "8bit", device, torch.bfloat16)
    job, cache, attending = Job(workload, config, device), PrefixCache(denoiser), Attending("8bit")

    def stocks_job() -> None:
        prefix = job.prefill(stock)
        for _ in range(STEPS):
            job.step(stock, prefix)

    def our_job() -> None:
        """As the nodes do it, with a search of the cache on every step."""
        for _ in range(STEPS):
            cache.next_step()
            prefix = cache.prefix_for(job.prompt(config), attending, lambda: math.inf, lambda: None)
            denoiser.step(prefix, job.latent[0], job.sigma[0], attending, lambda: None)
        cache.end_job()

    our_job()  # the first time that it is queued
    ms = race_ms({PEER: stocks_job, "ours": our_job})
    figures = {"stock_ms": ms[PEER], "quickdit_ms": ms["ours"], "speedup": ms[PEER] / ms["ours"]}
    return [{"workload": workload.name, "steps": STEPS, **figures, "our_prefills_in_all": cache.prefills}]
