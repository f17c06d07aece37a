"""The RTX race: the full model and attention alone, with neither side on Hopper's own instructions.

It is the nearest that an H100 comes to an RTX card, and is no card's speed.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

from ..engine.doctor.clock import ROUND_SECONDS, repeat
from ..engine.doctor.race import THEIRS, THEIRS_IN_INT8, Entry, race
from ..engine.doctor.tables import Row
from ..engine.formats.int8 import RotatedInt8
from ..engine.qwen_image21.benchmark.entries import entries
from ..engine.qwen_image21.benchmark.workloads import WORKLOADS, Job
from ..engine.qwen_image21.config import Config
from . import attention
from .stand_in import stand_ins

STEPS = 4  # that are profiled
# By a part of a kernel's name, ours or the peer's.
KINDS = {"gemm": "gemms_ms", "attention_kernel": "attention_ms", "attn_kernel": "attention_ms", "flash": "attention_ms"}


def times_by_kind(work: Callable[[], object]) -> dict[str, float]:
    """The GPU's time in one call's kernels."""
    repeat(work, STEPS)
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        repeat(work, STEPS)
        torch.cuda.synchronize()
    times = dict.fromkeys([*KINDS.values(), "other_passes_ms"], 0.0)
    for kernel in profiled.key_averages():
        kind = next((kind for part, kind in KINDS.items() if part in kernel.key.lower()), "other_passes_ms")
        times[kind] += kernel.device_time_total / STEPS / 1e3
    return times


def kernel_times(entry: Entry, job: Job) -> Row:
    """Of one step. The outer layers' bf16 products count among the other passes."""
    step = partial(job.step, model := entry.model(), job.prefill(model))
    return {"precision": entry.precision, "engine": entry.engine, **times_by_kind(step)}


@contextmanager
def as_on_rtx() -> Iterator[None]:
    # FlashAttention-2 takes no mask, so a prefill's text needs the second.
    older_attention = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
    with patch.dict(os.environ, TRITON_OVERRIDE_ARCH="sm86"), older_attention:
        yield


def _over_stocks_int8(field: list[Entry], job: Job) -> list[Row]:
    rows = race(field, job, ROUND_SECONDS)
    stock_ms = min(row["step_ms"] for row in rows if row["engine"] in (THEIRS, THEIRS_IN_INT8) and row["step_ms"])
    return [row | {"speedup": row["step_ms"] and stock_ms / row["step_ms"]} for row in rows]


def rtx_race(config: Config, device: torch.device) -> Iterator[tuple[str, list[Row]]]:
    with as_on_rtx(), stand_ins(config, device) as four_bits:
        field = [*entries(config, 1, [RotatedInt8], device), *four_bits]
        yield (
            "RTX race",
            [row for workload in WORKLOADS for row in _over_stocks_int8(field, Job(workload, config, device))],
        )
        yield "RTX race: kernel time", [kernel_times(entry, Job(WORKLOADS[0], config, device)) for entry in field]
        del field
        four_bits.clear()
        yield "RTX race: attention", attention.beside_kitchen(device)
        yield "RTX race: short attention", attention.on_short_calls(device, F.scaled_dot_product_attention)
        yield "RTX race: attention's error", attention.errors(device)
