"""What the measurements share. Each gives a list of flat rows."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

GIB = 2**30
ROUNDS, ROUND_SECONDS = 2, 1.5

Row = dict[str, Any]


def markdown(rows: list[Row]) -> str:
    def cell(value: object) -> str:
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    lines = [list(rows[0]), ["---"] * len(rows[0]), *([cell(value) for value in row.values()] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def timed_ms(work: Callable[[], object]) -> float:
    _wait_for_gpu()
    start = time.perf_counter()
    work()
    _wait_for_gpu()
    return (time.perf_counter() - start) * 1e3


def repeat(work: Callable[[], object], calls: int) -> None:
    for _ in range(calls):
        work()


def median_ms(work: Callable[[], object], runs: int = 3) -> float:
    return statistics.median(timed_ms(work) for _ in range(runs))


def _sustained_ms(work: Callable[[], object], seconds: float) -> list[float]:
    """The later half of a spell of back-to-back calls: a card runs short bursts at a clock it cannot hold."""
    times: list[float] = []
    while sum(times) < seconds * 1e3 or len(times) < 2:
        times.append(timed_ms(work))
    return times[len(times) // 2 :]


def race_ms(works: Mapping[str, Callable[[], object]], seconds: float = ROUND_SECONDS) -> dict[str, float]:
    """Each one's median. They run in turns, so that a drifting clock favours nobody."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(ROUNDS):
        for name, work in works.items():
            times[name] += _sustained_ms(work, seconds)
    return {name: statistics.median(samples) for name, samples in times.items()}


def with_peak(work: Callable[[], Any]) -> tuple[Any, int]:
    """Its result, and the most bytes of VRAM that it added."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return work(), torch.cuda.max_memory_allocated() - before


@contextmanager
def vram_cap(gib: float) -> Iterator[None]:
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(gib * GIB / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def peak_ram_gib(process: int | str = "self") -> float | None:
    """Linux only. Unlike getrusage's, this peak does not start from the parent process's."""
    status = Path(f"/proc/{process}/status")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / GIB if status.exists() else None


def in_fresh_process(module: str, *arguments: object, **environment: str) -> Any:
    """What a module of this package prints last, as JSON."""
    command = [sys.executable, "-m", f"{__package__}.{module}", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as elsewhere:  # in the checkout, our `nodes` would shadow ComfyUI's
        output = subprocess.check_output(command, env=os.environ | environment, cwd=elsewhere)
    return json.loads(output.splitlines()[-1])
