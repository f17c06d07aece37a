"""From a file and the user's choices to a model."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..kernels.operations import launch_problem
from .files.checkpoint import open_checkpoint
from .files.model_files import ModelFiles, find_files, typed_path
from .files.pins import check_pin, parse_pin
from .log import logger
from .model import Model
from .qwen_image21.config import check_int8_widths, read_config
from .qwen_image21.denoiser import Denoiser
from .qwen_image21.notices import file_notices
from .qwen_image21.weights import WeightSource
from .residency import Residency

PRECISIONS = ("auto", "exact", "int8")
ATTENTIONS = ("auto", "exact", "8bit")
DTYPES = (torch.bfloat16, torch.float32)


def load(
    path: str | os.PathLike[str],
    precision: str = "auto",
    attention: str = "auto",
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    sha256: str | None = None,
) -> Model:
    """Opens a Qwen-Image-2.1 safetensors file, or diffusers' folder of shards.

    precision: "int8", or "exact" for no quantizing; "auto" is "int8".
    attention: "8bit" or "exact"; "auto" is "exact" under exact precision, and "8bit" otherwise.
    device: by default the current GPU, or the CPU without one.
    dtype: of activations and unquantized weights. By default bfloat16 on a GPU and float32 on the CPU.
    sha256: refuse the file unless it has this hash.
    """
    return Model(load_denoiser(typed_path(path), precision, attention, device, dtype, sha256=sha256))


def open_denoiser(
    files: ModelFiles,
    precision: str = "auto",
    attention: str = "auto",
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    warn: Callable[[str], None] = logger.warning,
) -> Denoiser:
    """Checks the header and reads no weight yet, so that each can go straight to its place with its LoRAs merged.

    The denoiser reads only the files as they are now: a pin that is checked after this call holds for it.
    """
    precision, attention = resolve_choices(precision, attention)
    device = _indexed_device(device)
    dtype = dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be torch.bfloat16 or torch.float32, not {dtype}: activations overflow float16")

    with open_checkpoint(files) as checkpoint:
        config = read_config(checkpoint)
        if precision == "int8":
            check_int8_widths(checkpoint, config)
        for notice in file_notices(checkpoint, config, precision):
            warn(notice)
    if problem := launch_problem(device):
        warn(f"QuickDiT runs on slow torch operations, not on its kernels: {problem}")
    weights = Residency(WeightSource(files, config, precision, dtype), device)
    return Denoiser(config, weights, precision, attention, dtype)


def load_denoiser(path: Path, *args: Any, sha256: str | None = None, **kwargs: Any) -> Denoiser:
    """With every weight on the device. The other arguments are `open_denoiser`'s."""
    files, pin = find_files(path), parse_pin(sha256)
    denoiser = open_denoiser(files, *args, **kwargs)
    if pin:
        check_pin(files, pin)
    denoiser.weights.fit(math.inf)
    denoiser.weights.complete()
    return denoiser


def resolve_choices(precision: str, attention: str) -> tuple[str, str]:
    precision = _choice("precision", precision, PRECISIONS, auto="int8")
    return precision, _choice("attention", attention, ATTENTIONS, auto="exact" if precision == "exact" else "8bit")


def _choice(name: str, value: str, choices: Sequence[str], auto: str) -> str:
    choice = str(value).strip().lower()
    if choice not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return auto if choice == "auto" else choice


def _indexed_device(name: torch.device | str | None) -> torch.device:
    """A bare "cuda" means another card whenever the current one changes."""
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name is None else name)
    if device.type != "cuda":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is '{device}', but torch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
