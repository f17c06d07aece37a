"""This model in each precision, on our kernels and on ComfyUI's, for the race."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ....kernels.gpu import running_on
from ....kernels.operations import operations_for
from ...doctor.race import OURS, THEIRS, THEIRS_IN_INT8, Entry, fastest, race
from ...doctor.tables import Row
from ...families import QWEN_IMAGE_21
from ...formats import DEFAULT, PRECISIONS
from ...formats.precision import Precision
from ...log import OnProgress, unreported
from ...selection import Choices, checked_selection
from ..config import Config
from .random_model import DTYPE, model_of, random_layers
from .workloads import WORKLOADS, Job, Workload

REPEATS = 4  # of one block. Its weights are larger than any GPU's cache, so they run as slowly as another's would
SECONDS = 0.4
SMALL_CONFIG = Config(blocks=1, width=256, hidden=768, context_dim=64)  # for the CPU
SMALL_WORKLOADS = [Workload("128²", 8, 0), Workload("128² + 2 references", 8, 2)]


def entries(config: Config, repeats: int, precisions: Iterable[Precision], device: torch.device) -> Iterator[Entry]:
    """Without comfy-kitchen there are only ours, of which `exact` is torch's operations."""
    ops, layers = operations_for(device), {name: weight.to(DTYPE) for name, weight in random_layers(config, device)}

    def ours(precision: Precision) -> Any:
        choices = Choices(precision.NAME, "8bit" if precision.QUANTIZES else "exact")  # by name, so none falls back
        selection = checked_selection(choices, None, ops, device, DTYPE, config.uses, has_rope=True)
        return model_of(layers, config, repeats, selection, ops)

    for precision in precisions:
        if precision.runs_as(ops.tuning, False, "")[0] is precision:
            yield Entry(precision.NAME, OURS, cache(partial(ours, precision)))
        if find_spec("comfy_kitchen"):
            yield from _comfyuis_entries(layers, config, repeats, precision)


def _comfyuis_entries(layers: Mapping[str, Tensor], config: Config, repeats: int, kind: Precision) -> Iterator[Entry]:
    from .stock import Stock, as_kitchens, has_int8_attention

    @cache
    def weights() -> dict[str, Tensor]:
        return {
            f"{name}.weight": as_kitchens(x, kind) if kind.QUANTIZES and QWEN_IMAGE_21.is_ours(name) else x
            for name, x in layers.items()
        }

    yield Entry(kind.NAME, THEIRS, lambda: Stock(config, weights(), False, repeats))
    if kind.QUANTIZES and has_int8_attention(layers["img_in"].device):
        yield Entry(kind.NAME, THEIRS_IN_INT8, lambda: Stock(config, weights(), True, repeats))


def race_on(device: torch.device, on_progress: OnProgress = unreported) -> tuple[list[Row], str]:
    """Every precision at the first size, and the default at the others too. It takes about 6 GB."""
    config, workloads = (SMALL_CONFIG, SMALL_WORKLOADS) if device.type == "cpu" else (Config(blocks=1), WORKLOADS)
    backends: Any = nullcontext
    if find_spec("comfy_kitchen"):
        from .stock import comfyuis_backends as backends
    with running_on(device), backends() as backend:
        on_progress(0, len(workloads))
        field = list(entries(config, REPEATS, PRECISIONS.values(), device))
        rows = race(field, Job(workloads[0], config, device), SECONDS)
        verdict, field = fastest(rows), [entry for entry in field if entry.precision == DEFAULT.NAME]
        for done, workload in enumerate(workloads[1:], start=1):
            on_progress(done, len(workloads))
            rows += race(field, Job(workload, config, device), SECONDS)
    if backend and not any(row["step_ms"] for row in rows if row["engine"] != OURS):
        return rows, f"None of ComfyUI's own kernels ran, so update comfy-kitchen to compare with them. {verdict}"
    if backend is None:
        return rows, f"comfy-kitchen is not installed, so ComfyUI's own kernels were not timed. {verdict}"
    return rows, f"ComfyUI's steps ran on comfy-kitchen's {backend} backend, as they would in ComfyUI. {verdict}"
