"""What `generate` asks of a model, be it the demo or a diffusers pipeline."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from PIL import Image

from ..engine.qwen_image21.denoiser import Denoiser
from ..kernels.gpu import name_of
from .jobs import Job
from .pictures import Record

OnStep = Callable[[], object]


class Renderer(Protocol):
    device: torch.device

    def render(self, job: Job, references: Sequence[Image.Image], on_step: OnStep) -> tuple[Image.Image, Record]:
        """An RGBA picture, and what really ran."""


def what_runs(denoiser: Denoiser) -> Record:
    return {
        "precision": denoiser.selection.precision.NAME,
        "attention": denoiser.selection.attention,
        "dtype": str(denoiser.dtype).removeprefix("torch."),
        "operations": denoiser.ops.name,
        "device": name_of(denoiser.device) if denoiser.device.type == "cuda" else denoiser.device.type,
    }
