"""The fixed prompts in one precision: a column of the contact sheet."""

import logging
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from itertools import pairwise
from logging.handlers import BufferingHandler
from multiprocessing import get_context
from typing import NamedTuple

from PIL import Image
from tqdm import tqdm

from ..engine.doctor.clock import now_ms
from ..engine.log import logger
from ..kernels.gpu import available_bytes, resolve_device
from ..pipeline.jobs import Job
from ..pipeline.recipe import Recipe
from ..pipeline.renderer import Renderer
from ..pipeline.worker import Worker
from ..tests.support.measures import GIB, vram_cap
from .measure import fault_in_words

EDITED, EDIT = "text", "edit"
PROMPTS = {
    EDITED: 'A bakery\'s front in the morning. Its sign says "FRESH BREAD", and a chalkboard says "Open 7 to 15".',
    "face": "A close portrait photograph of an old fisherman with a grey beard, in soft window light.",
    "faces": "A photograph of five friends of different ages, who laugh at a table and wave at the camera.",
    EDIT: 'Change the sign to "WARM CAKES", and keep everything else as it is.',
}
DIED = "its process died, most often for lack of RAM"


class Drawn(NamedTuple):
    picture: Image.Image | None = None
    step_ms: float | None = None
    ran_as: str = ""
    fault: str = ""


class Column(NamedTuple):
    drawn: dict[str, Drawn]  # by the prompt's name
    notices: list[str]


def _draw(renderer: Renderer, job: Job, references: list[Image.Image], bar: tqdm) -> Drawn:
    """Only what lies between two steps' ends is timed. All loading and compiling come before the first."""
    ends: list[float] = []

    def note_the_time() -> None:
        ends.append(now_ms())
        bar.update()

    try:
        picture, ran = renderer.render(job, references, note_the_time)
    except Exception as error:
        return Drawn(fault=fault_in_words(error))
    return Drawn(picture, statistics.median(end - start for start, end in pairwise(ends)), ran["precision"])


def _draw_all(recipe: Recipe, job: Job, reference: Image.Image | None) -> dict[str, Drawn]:
    renderer, drawn = Worker(recipe).renderer, dict[str, Drawn]()
    with tqdm(desc=recipe.precision, total=len(PROMPTS) * recipe.steps, unit="step") as bar:
        for seed, (name, prompt) in enumerate(PROMPTS.items()):  # an edit must not start from its reference's noise
            its_job = job._replace(prompt=prompt, seed=seed)
            if name != EDIT:
                drawn[name] = _draw(renderer, its_job, [], bar)
            elif reference := reference or drawn[EDITED].picture:
                drawn[name] = _draw(renderer, its_job, [reference], bar)
            else:
                drawn[name] = Drawn(fault="there is no picture to edit")
    return drawn


def _column(recipe: Recipe, job: Job, reference: Image.Image | None) -> Column:
    logger.addHandler(told := BufferingHandler(sys.maxsize))
    told.setLevel(logging.WARNING)
    device = resolve_device(None)
    try:
        # Past its VRAM, Windows' driver would go on in RAM, slowly and without a word.
        with vram_cap(available_bytes(device) / GIB) if device.type == "cuda" else nullcontext():
            drawn = _draw_all(recipe, job, reference)
    except Exception as error:
        drawn = dict.fromkeys(PROMPTS, Drawn(fault=fault_in_words(error)))
    logger.removeHandler(told)
    return Column(drawn, list(dict.fromkeys(record.getMessage() for record in told.buffer)))


def draw_column(recipe: Recipe, job: Job, reference: Image.Image | None) -> Column:
    """In a process of its own, since a kernel's crash ends CUDA for the whole process, and a lack of RAM kills it.

    Without a reference, it edits its own first picture.
    """
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        try:
            return process.submit(_column, recipe, job, reference).result()
        except BrokenProcessPool:
            return Column(dict.fromkeys(PROMPTS, Drawn(fault=DIED)), [])
