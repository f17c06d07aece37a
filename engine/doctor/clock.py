"""Times work on the GPU as a job runs it: back to back, for long enough that the card is warm."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

ROUNDS, ROUND_SECONDS = 2, 1.5


def now_ms() -> float:
    """Once the GPU has done what it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() * 1e3


def timed_ms(work: Callable[[], object]) -> float:
    start = now_ms()
    work()
    return now_ms() - start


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
    """Each one's median. They alternate, so that a drifting clock favours nobody."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(ROUNDS):
        for name, work in works.items():
            times[name] += _sustained_ms(work, seconds)
    return {name: statistics.median(samples) for name, samples in times.items()}
