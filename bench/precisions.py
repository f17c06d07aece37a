"""The full model in every precision: beside ComfyUI INT8, and on the paths of other GPU generations."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from ..engine import load
from ..engine.doctor.clock import race_ms, timed_ms
from ..engine.doctor.tables import Row
from ..engine.formats import QUANTIZED
from ..engine.qwen_image21.benchmark.workloads import WORKLOADS, Job
from ..engine.qwen_image21.config import Config
from ..engine.qwen_image21.loading import load_denoiser
from ..engine.qwen_image21.model import Model
from ..engine.selection import Choices, checked_selection
from ..kernels.operations import operations_for
from ..kernels.selfcheck import fault_of
from ..tests.support.measures import GIB, relative_error
from .measure import in_fresh_process, with_peak
from .qwen import PEER, Contender

# Triton's override compiles for an older generation. Blackwell's path is compiled for this GPU, which emulates it.
PATHS = [
    ("86", "sm86", ["int8", "int4", "int4-a4"]),
    ("89", "sm89", ["int8", "int4", "int4-a4"]),
    ("120", "", ["mxfp8", "nvfp4"]),
]


def beside_stock(config: Config, peer: Contender, path: Path, device: torch.device) -> list[Row]:
    """At 1024². The error is against `exact` in fp32."""
    job, field, load_s = Job(WORKLOADS[0], config, device), {PEER: peer}, {}
    expected = job.run(load(path, "exact", dtype=torch.float32))

    def add(precision: str) -> None:
        denoiser = load_denoiser(path, precision)
        field[precision] = Contender(Model(denoiser), denoiser.weights.nbytes)

    tuning = operations_for(device).tuning
    for precision in (name for name, kind in QUANTIZED.items() if kind.runs_as(tuning, False, "")[0] is kind):
        load_s[precision] = timed_ms(partial(add, precision)) / 1e3

    def self_check_s(precision: str) -> float:
        """With its kernels compiled."""
        fault_of.cache_clear()
        select = partial(
            checked_selection,
            Choices(precision),
            None,
            operations_for(device),
            device,
            torch.bfloat16,
            config.uses,
            True,
        )
        return timed_ms(select) / 1e3

    errors = {name: relative_error(job.run(model), expected) for name, (model, _) in field.items()}
    step_ms = race_ms({name: partial(job.step, model, job.prefill(model)) for name, (model, _) in field.items()})
    return [
        {
            "contender": name,
            "step_ms": step_ms[name],
            "speedup": step_ms[PEER] / step_ms[name],
            "weights_gib": weight_bytes / GIB,
            "peak_gib": (weight_bytes + with_peak(partial(job.run, model))[1]) / GIB,
            "error": errors[name],
            "load_s": load_s.get(name),
            "self_check_s": None if name == PEER else self_check_s(name),
        }
        for name, (model, weight_bytes) in field.items()
    ]


def on_other_cards(path: Path) -> Iterator[tuple[str, list[Row]]]:
    def errors(generation: str, override: str, precisions: list[str]) -> list[Row]:
        return in_fresh_process("other_card", generation, path, *precisions, TRITON_OVERRIDE_ARCH=override)

    with ThreadPoolExecutor() as pool:  # nothing here is timed
        yield "other cards' paths", [row for rows in pool.map(errors, *zip(*PATHS, strict=True)) for row in rows]
