"""A batch over Ray's actors, a model to a GPU. Ray places them, restarts them and retries their jobs."""

import logging
import math
import platform
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import ray
import torch
from ray.exceptions import RayActorError, RayTaskError
from ray.util import ActorPool

from .. import __version__
from ..engine.log import in_one_line, logger
from .extras import require_extra
from .jobs import Job
from .recipe import Recipe
from .worker import Outcome, Task, Worker

RETRIES = 3  # of a job whose worker dies
DIED = "its worker died on every try, most often for lack of RAM. Try fewer --workers"


class _Actor:
    def __init__(self, recipe: Recipe, version: str, threads: int) -> None:
        self._recipe, self._version = recipe, version
        logging.basicConfig(format="%(message)s")
        torch.set_num_threads(threads)  # a CPU's sums, and so its bits, depend on this

    @cached_property
    def _worker(self) -> Worker:
        """Not in `__init__`, whose errors Ray reports as a death."""
        if self._version != __version__:
            raise ValueError(f"it has QuickDiT {__version__}, and the caller {self._version}. Install the same")
        if self._recipe.pipeline:
            require_extra("pipeline")
        self._recipe.require_its_files()
        return Worker(self._recipe)

    def attempt(self, task: Task) -> Outcome:
        try:
            return self._worker.attempt(task)
        except Exception as error:
            raise OSError(f"the machine {platform.node()} cannot draw: {in_one_line(error)}") from None


def workers_and_share(gpus_by_machine: list[int], workers: int | None) -> tuple[int, float]:
    """Each one's share is of a GPU. By default a worker has a whole one, or without any GPU a machine."""
    gpus = sum(gpus_by_machine)
    count = workers or gpus or len(gpus_by_machine)
    return count, gpus and 1000 // math.ceil(count / gpus) / 1000  # rounded down, or three thirds might not fit


def _pool(recipe: Recipe, workers: int | None, jobs: int) -> ActorPool:
    gpus = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
    if not sum(gpus):
        logger.warning("Ray sees no GPU, so the pictures are drawn on CPUs.")
    count, share = workers_and_share(gpus, workers)
    actor: Any = ray.remote(
        num_cpus=0, num_gpus=share, scheduling_strategy="SPREAD", max_restarts=-1, max_task_retries=RETRIES
    )(_Actor)
    return ActorPool([actor.remote(recipe, __version__, torch.get_num_threads()) for _ in range(min(count, jobs))])


def attempts_on_ray(recipe: Recipe, workers: int | None, jobs: int, tasks: Iterable[Task]) -> Iterator[Outcome]:
    """It takes a task only when a worker is free, so that few references are in memory."""
    pool, running = _pool(recipe, workers, jobs), dict[Path, Job]()

    def next_outcome() -> Iterator[Outcome]:
        try:
            outcome = pool.get_next_unordered()
        except RayTaskError as error:
            raise OSError(str(error.cause)) from None
        except RayActorError:  # the pool does not say whose, so it is told at the end
            return
        del running[outcome.job.output]
        yield outcome

    for task in tasks:
        pool.submit(lambda actor, its_task: actor.attempt.remote(its_task), task)
        running[task.job.output] = task.job
        while not pool.has_free() and pool.has_next():
            yield from next_outcome()
    while pool.has_next():
        while idle := pool.pop_idle():  # its GPU may be all that is left for a worker whose machine has gone
            ray.kill(idle)
        yield from next_outcome()
    yield from (Outcome(job, fault=DIED) for job in running.values())
