"""From a job to a picture file's bytes, with a model that is loaded once. On Ray, each actor is one of these."""

import hashlib
from functools import cached_property
from typing import NamedTuple

from .. import __version__
from ..engine.log import in_one_line
from ..kernels.gpu import has_lost_context
from . import pictures
from .demo_renderer import DemoRenderer
from .jobs import Job
from .pictures import Record
from .recipe import Recipe
from .renderer import OnStep, Renderer


class Task(NamedTuple):
    """A job with its references read, so that a worker needs none of the caller's files."""

    job: Job
    references: list[bytes]
    settings: Record  # all that was asked for. A picture with the same is done

    @classmethod
    def of(cls, job: Job, recipe: Recipe) -> "Task":
        references = [path.read_bytes() for path in job.references]
        settings: Record = {"prompt": job.prompt, "seed": job.seed, "size": job.size and list(job.size)}
        settings["references_sha256"] = [hashlib.sha256(content).hexdigest() for content in references]
        return cls(job, references, settings | recipe.settings())


class Outcome(NamedTuple):
    job: Job
    picture: bytes | None = None
    fault: str = ""


class Worker:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    @cached_property
    def renderer(self) -> Renderer:
        if not self._recipe.pipeline:
            return DemoRenderer(self._recipe)
        from .diffusers_renderer import DiffusersRenderer

        return DiffusersRenderer(self._recipe)

    def draw(self, task: Task, on_step: OnStep = lambda: None) -> bytes:
        references = list(map(pictures.decode, task.references, task.job.references))
        picture, ran = self.renderer.render(task.job, references, on_step)
        record = {"settings": task.settings, "ran": ran, "files": self._recipe.file_names(), "version": __version__}
        return pictures.encode(picture, pictures.format_of(task.job.output), record)

    def attempt(self, task: Task) -> Outcome:
        """It raises only for what would fail every later job too."""
        device = self.renderer.device
        try:
            return Outcome(task.job, self.draw(task))
        except Exception as error:
            if has_lost_context(device):
                advice = "Run the command again, and it goes on where it stopped"
                raise OSError(f"CUDA stopped working ({in_one_line(error)}). {advice}") from None
            return Outcome(task.job, fault=in_one_line(error))
