"""A step inside diffusers' pipeline, with our transformer and with its own, beside a step of the engine alone."""

import statistics
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, QwenImage21Pipeline, QwenImage21Transformer2DModel

from ..engine import load
from ..engine.doctor.clock import ROUNDS, now_ms, timed_ms
from ..engine.doctor.tables import Row
from ..engine.qwen_image21.benchmark.random_model import DTYPE
from ..engine.qwen_image21.benchmark.workloads import Job, Workload
from ..engine.qwen_image21.config import Config
from ..pipeline import load_transformer
from ..tests.support.random_weights import random_weights
from ..tests.support.tiny_pipeline import tiny_processor

THEIRS, OURS, ENGINE = "diffusers bf16", "QuickDiT int8 in the pipeline", "QuickDiT int8 alone"
STEPS = 40


def _diffusers_own(config: Config, device: torch.device) -> Any:
    with torch.device("meta"):
        model = QwenImage21Transformer2DModel(
            in_channels=config.channels,
            out_channels=config.channels,
            num_layers=config.blocks,
            num_attention_heads=config.heads,
            context_in_dim=config.context_dim,
            mlp_ratio=config.hidden // config.width,
        )
    model.load_state_dict(random_weights(config.fused(False), False, device), assign=True)
    tables = QwenImage21Transformer2DModel(num_layers=0, num_attention_heads=1)  # which no state holds
    model.pos_embed, model.time_text_embed.time_proj = tables.pos_embed, tables.time_text_embed.time_proj
    return model.to(device).eval()


def _pipeline_steps(transformer: Any, workload: Workload, config: Config, device: torch.device) -> list[float]:
    """From the end of one step to the end of the next, so with the scheduler and all of the loop."""
    pipe = QwenImage21Pipeline(FlowMatchEulerDiscreteScheduler(), None, None, tiny_processor(), transformer)
    pipe.set_progress_bar_config(disable=True)
    ends: list[float] = []

    def note_the_time(*_: object) -> dict[str, object]:
        ends.append(now_ms())
        return {}

    pipe(
        prompt_embeds=torch.randn(1, workload.text, config.context_dim, device=device, dtype=DTYPE),
        output_resolution=16 * workload.side,
        num_inference_steps=STEPS,
        output_type="latent",
        callback_on_step_end=note_the_time,
    )
    return [end - start for start, end in pairwise(ends)]


def steps(config: Config, path: Path, device: torch.device, workload: Workload) -> list[Row]:
    """`path` is a file of that config. The workload has no references, which would need a VAE."""
    engine, job = load(path, "int8", device=device, dtype=DTYPE), Job(workload, config, device)
    engine_step = partial(job.step, engine, job.prefill(engine))
    through_pipeline = partial(_pipeline_steps, workload=workload, config=config, device=device)
    runs: dict[str, Callable[[], list[float]]] = {
        THEIRS: partial(through_pipeline, _diffusers_own(config, device)),
        OURS: partial(through_pipeline, load_transformer(path, "int8", device=device, dtype=DTYPE)),
        ENGINE: lambda: [timed_ms(engine_step) for _ in range(STEPS)],
    }
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            times[name] += run()[STEPS // 2 :]  # by then the card runs at a clock that it can hold
    step_ms = {name: statistics.median(samples) for name, samples in times.items()}
    return [
        {
            "workload": workload.name,
            "contender": name,
            "step_ms": ms,
            "speedup": step_ms[THEIRS] / ms,
            "to_engine": ms / step_ms[ENGINE],
        }
        for name, ms in step_ms.items()
    ]
