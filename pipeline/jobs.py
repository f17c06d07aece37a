"""One picture that `generate` is asked for."""

import re
from pathlib import Path
from typing import NamedTuple

from ..engine.qwen_image21.inputs import MAX_REFERENCES, MAX_TOKENS
from .pictures import check_picture

MAX_SEED = 2**64 - 1
MAX_PROMPT = 65_536  # characters
TOKEN_SIDE, SIDE_STEP = 16, 32  # pixels; diffusers rounds any other side down

Size = tuple[int, int]  # width and height, in pixels


class Job(NamedTuple):
    prompt: str
    seed: int
    size: Size | None  # None leaves it to the model
    references: tuple[Path, ...]
    output: Path


def parse_size(text: str) -> Size:
    sides = re.fullmatch(r"\s*(\d{1,6})\s*(?:[x*\N{MULTIPLICATION SIGN}]\s*(\d{1,6})\s*)?", text.lower())
    if not sides or min(width := int(sides[1]), height := int(sides[2] or sides[1])) < TOKEN_SIDE:
        raise ValueError(f"must be a size in pixels, such as 1024 or 1280x704, not {text[:40]!r}")
    return width, height


def _check_size(width: int, height: int) -> None:
    if width % SIDE_STEP or height % SIDE_STEP:
        near = "x".join(str(max(side - side % SIDE_STEP, SIDE_STEP)) for side in (width, height))
        raise ValueError(f"the size {width}x{height} must be a multiple of {SIDE_STEP} on both sides, such as {near}")
    if width * height > (most := MAX_TOKENS["picture"] * TOKEN_SIDE**2):
        raise ValueError(f"the size {width}x{height} has more than the limit of {most:,} pixels")


def check_job(job: Job) -> None:
    """All that can be known without a model."""
    if len(job.prompt) > MAX_PROMPT:
        raise ValueError(f"the prompt has {len(job.prompt):,} characters, and the limit is {MAX_PROMPT:,}")
    if job.size:
        _check_size(*job.size)
    if len(job.references) > MAX_REFERENCES:
        raise ValueError(f"there are {len(job.references)} references, and the model takes at most {MAX_REFERENCES}")
    for reference in job.references:
        check_picture(reference)


def check_real_job(job: Job) -> None:
    """The demo skips what it cannot read, but a real tokenizer fails on it."""
    check_job(job)
    if broken := re.search("[\ud800-\udfff]", job.prompt):
        raise ValueError(f"character {broken.end()} of the prompt is not UTF-8 text. Type it again, or remove it")
