"""Each precision's step beside ComfyUI's own, and which of them is the fastest on this GPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ..formats import PRECISIONS
from .clock import race_ms
from .tables import Row

OURS, THEIRS, THEIRS_IN_INT8 = "QuickDiT", "ComfyUI", "ComfyUI with INT8 attention"


class Entry(NamedTuple):
    precision: str
    engine: str
    model: Callable[[], Any]  # made at the first call, so that a failure costs only its own rows


def race(field: Sequence[Entry], job: Any, seconds: float) -> list[Row]:
    """The speed-up is over the faster of ComfyUI's two in the same precision."""
    steps, notes = {}, {}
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
        rows.append({"workload": job.name, "precision": precision, "engine": engine, **figures})
    return rows


def _choice(row: Row) -> str:
    if row["engine"] == OURS:
        return f"QuickDiT with precision '{row['precision']}'"
    precision = PRECISIONS[row["precision"]]
    stored = precision.MARKER["format"] if precision.QUANTIZES else "bf16"
    attention = ", with its INT8 attention" * (row["engine"] == THEIRS_IN_INT8)
    return f"ComfyUI's own loader (precision 'comfyui') on a file in the {stored} format{attention}"


def fastest(rows: Sequence[Row]) -> str:
    """Of one workload's rows."""
    if not (ranked := sorted((row for row in rows if row["step_ms"]), key=lambda row: row["step_ms"])):
        return "Nothing could be timed. The table says why."
    verdict = f"At {ranked[0]['workload']}, the fastest choice here is {_choice(ranked[0])}."
    finer = [row for row in ranked if PRECISIONS[row["precision"]].BITS > 4]
    if finer and finer[0] is not ranked[0]:
        verdict += f" 4 bits change the picture the most. Without them, it is {_choice(finer[0])}."
    return verdict
