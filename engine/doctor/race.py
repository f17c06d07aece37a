"""Each precision's step beside ComfyUI's own, on random weights, and which of them is the fastest on this GPU."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.gpu import running_on
from ...kernels.operations import operations_for
from ..qwen_image21.benchmark.random_model import DTYPE, model_of, random_layers
from ..qwen_image21.benchmark.workloads import WORKLOADS, Job, Workload
from ..qwen_image21.config import Config, is_block_linear
from ..selection import PRECISIONS, Choices, checked_selection, planned_selection
from .clock import race_ms
from .tables import Row

# One block's weights are larger than any GPU's cache, so running them again is as slow as running another's.
REPEATS, SECONDS = 4, 0.4
SMALL_CONFIG = Config(blocks=1, width=256, hidden=768, context_dim=64)  # for the CPU
SMALL_WORKLOADS = [Workload("128²", 8, 0), Workload("128² + 2 references", 8, 2)]
OURS, THEIRS, THEIRS_IN_INT8 = "QuickDiT", "ComfyUI", "ComfyUI with INT8 attention"


class Entry(NamedTuple):
    precision: str
    engine: str
    model: Callable[[], Any]  # made at the first call, so that a failure costs only its own rows


def entries(config: Config, repeats: int, precisions: Sequence[str], device: torch.device) -> Iterator[Entry]:
    """Without comfy-kitchen there are only ours, of which `exact` is torch's operations."""
    ops, layers = operations_for(device), {name: weight.to(DTYPE) for name, weight in random_layers(config, device)}

    def ours(precision: str) -> Any:
        choices = Choices(precision, "exact" if precision == "exact" else "8bit")  # by name, so none falls back
        selection = checked_selection(choices, None, ops, device, DTYPE, config.uses, has_rope=True)
        return model_of(layers, config, repeats, selection, ops)

    for precision in precisions:
        if planned_selection(Choices(precision), None, ops.tuning).precision == precision:
            yield Entry(precision, OURS, cache(partial(ours, precision)))
        if find_spec("comfy_kitchen"):
            yield from _comfyuis_entries(layers, config, repeats, precision)


def _comfyuis_entries(layers: Mapping[str, Tensor], config: Config, repeats: int, precision: str) -> Iterator[Entry]:
    from ..qwen_image21.benchmark.stock import Stock, as_kitchens, has_int8_attention

    @cache
    def weights() -> dict[str, Tensor]:
        return {
            f"{name}.weight": as_kitchens(x, precision) if precision != "exact" and is_block_linear(name) else x
            for name, x in layers.items()
        }

    yield Entry(precision, THEIRS, lambda: Stock(config, weights(), False, repeats))
    if precision != "exact" and has_int8_attention(layers["img_in"].device):
        yield Entry(precision, THEIRS_IN_INT8, lambda: Stock(config, weights(), True, repeats))


def race(field: Sequence[Entry], workload: Workload, config: Config, device: torch.device, seconds: float) -> list[Row]:
    """The speed-up is over the faster of ComfyUI's two in the same precision."""
    job, steps, notes = Job(workload, config, device), {}, {}
    for precision, engine, make in field:
        try:
            model = make()
            (step := partial(job.step, model, job.prefill(model)))()  # compiles
            steps[f"{precision} {engine}"] = step
        except Exception as error:  # any version of comfy-kitchen may be installed, on any card
            is_memory = isinstance(error, torch.OutOfMemoryError)
            notes[precision, engine] = "out of memory" if is_memory else " ".join(repr(error).split())[:200]
    times, rows = race_ms(steps, seconds), []
    for precision, engine, _ in field:
        ms = times.get(f"{precision} {engine}")
        peer_ms = min(filter(None, (times.get(f"{precision} {x}") for x in (THEIRS, THEIRS_IN_INT8))), default=None)
        figures = {"step_ms": ms, "speedup": ms and peer_ms and peer_ms / ms, "note": notes.get((precision, engine))}
        rows.append({"workload": workload.name, "precision": precision, "engine": engine, **figures})
    return rows


def _choice(row: Row) -> str:
    if row["engine"] == OURS:
        return f"QuickDiT with precision '{row['precision']}'"
    from ..qwen_image21.benchmark.stock import KITCHEN_FORMATS

    stored = "bf16" if row["precision"] == "exact" else KITCHEN_FORMATS[row["precision"]][1]["format"]
    attention = ", with its INT8 attention" * (row["engine"] == THEIRS_IN_INT8)
    return f"ComfyUI's own loader (precision 'comfyui') on a file in the {stored} format{attention}"


def fastest(rows: Sequence[Row]) -> str:
    """Of one workload's rows."""
    if not (ranked := sorted((row for row in rows if row["step_ms"]), key=lambda row: row["step_ms"])):
        return "Nothing could be timed. The table says why."
    verdict = f"At {ranked[0]['workload']}, the fastest choice here is {_choice(ranked[0])}."
    finer = [row for row in ranked if not row["precision"].startswith("int4")]
    if finer and finer[0] is not ranked[0]:
        verdict += f" 4 bits change the picture the most. Without them, it is {_choice(finer[0])}."
    return verdict


def race_on(device: torch.device) -> tuple[list[Row], str]:
    """Every precision at the first size, and `int8` at the others too. It takes about 6 GB."""
    config, workloads = (SMALL_CONFIG, SMALL_WORKLOADS) if device.type == "cpu" else (Config(blocks=1), WORKLOADS)
    backends: Any = nullcontext
    if find_spec("comfy_kitchen"):
        from ..qwen_image21.benchmark.stock import comfyuis_backends as backends
    with running_on(device), backends() as backend:
        field = list(entries(config, REPEATS, PRECISIONS[1:], device))
        rows = race(field, workloads[0], config, device, SECONDS)
        verdict, field = fastest(rows), [entry for entry in field if entry.precision == "int8"]
        rows += [row for workload in workloads[1:] for row in race(field, workload, config, device, SECONDS)]
    if backend and not any(row["step_ms"] for row in rows if row["engine"] != OURS):
        return rows, f"None of ComfyUI's own kernels ran, so update comfy-kitchen to compare with them. {verdict}"
    if backend is None:
        return rows, f"comfy-kitchen is not installed, so ComfyUI's own kernels were not timed. {verdict}"
    return rows, f"ComfyUI's steps ran on comfy-kitchen's {backend} backend, as they would in ComfyUI. {verdict}"
