"""Many jobs: which are still to do, and saving each as it arrives."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ..engine.log import in_one_line, logger, some
from .jobs import Job
from .pictures import record_of, write_whole
from .recipe import Recipe
from .worker import Outcome, Task

Attempts = Callable[[Iterable[Task]], Iterable[Outcome]]  # an outcome for each task, in any order


def unfinished(jobs: Sequence[Job], recipe: Recipe) -> list[Job]:
    """A picture is done if it is whole, and records this very job."""
    left, outdated, foreign = [], list[str](), list[str]()
    for job in jobs:
        record = record_of(job.output)
        if record and record.get("settings") == Task.of(job, recipe).settings:
            continue
        left.append(job)
        if record is not None:
            (outdated if record else foreign).append(job.output.name)
    if foreign:
        folder = jobs[0].output.parent
        raise FileExistsError(f"{folder} has {some(foreign)}, which another program made. Give -o another folder")
    if outdated:
        logger.warning(f"These pictures were made with other settings, and are drawn again: {some(outdated)}.")
    return left


def draw_all(jobs: Sequence[Job], recipe: Recipe, attempts: Attempts, on_job: Callable[[], object]) -> list[Path]:
    """Returns the pictures that failed. The reason for each is logged."""
    failed: list[Path] = []

    def fail(job: Job, fault: str) -> None:
        logger.error(f"{job.output.name} failed: {fault}")
        failed.append(job.output)

    def tasks() -> Iterator[Task]:
        for job in jobs:
            try:
                yield Task.of(job, recipe)
            except OSError as error:  # a reference has gone since the check
                fail(job, in_one_line(error))
                on_job()

    for job, picture, fault in attempts(tasks()):
        if picture is None:
            fail(job, fault)
        else:
            try:
                write_whole(picture, job.output)
            except OSError as error:
                fail(job, in_one_line(error))
        on_job()
    return failed
