"""`generate` without `--model`."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageOps

from ..demo import MODEL_PATH, PICTURE_SIDE, prompts
from ..demo.sampling import draw
from ..engine.log import logger
from ..engine.qwen_image21.loading import load_denoiser
from ..engine.qwen_image21.model import Model
from .jobs import Job, check_job
from .pictures import Record
from .recipe import Recipe
from .renderer import OnStep, what_runs

SIZE = PICTURE_SIDE, PICTURE_SIDE


def check_demo_job(job: Job) -> None:
    check_job(job)
    if job.size not in (None, SIZE):
        raise ValueError(f"the demo model draws only {SIZE[0]}x{SIZE[1]} pictures. For other sizes, add --model")


class DemoRenderer:
    def __init__(self, recipe: Recipe) -> None:
        denoiser = load_denoiser(MODEL_PATH, recipe.precision, recipe.attention, sha256=recipe.transformer.sha256)
        self._model, self._steps, self._ran = Model(denoiser), recipe.steps, what_runs(denoiser)
        self.device = denoiser.device

    def __str__(self) -> str:
        return f"Demo model: {self._model}"

    def render(self, job: Job, references: Sequence[Image.Image], on_step: OnStep) -> tuple[Image.Image, Record]:
        if (request := prompts.parse(job.prompt)).notice:
            logger.warning(request.notice)
        if references[1:]:
            logger.warning("The demo model edits one picture, so it takes only the last reference.")
        reference = torch.from_numpy(np.array(ImageOps.fit(references[-1], SIZE))) / 255 if references else None
        pixels = draw(self._model, request, reference, job.seed, self._steps, on_step)
        return Image.fromarray((pixels * 255).round().byte().contiguous().numpy()), self._ran
