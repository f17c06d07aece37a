"""From a file and the user's choices to a model."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...kernels.gpu import available_bytes, resolve_device
from ...kernels.operations import Operations, launch_problem, operations_for
from ..files.checkpoint import open_checkpoint
from ..files.model_files import ModelFiles, find_files, typed_path
from ..hub.pins import check_pin, parse_pin
from ..log import logger
from ..memory.ram import Ram
from ..memory.weights import OffloadedWeights
from ..selection import checked_selection, parse_choices
from .config import check_quantizable, file_notices, files_precision, read_config
from .denoiser import Denoiser
from .memory import SLACK
from .model import Model
from .weights import WeightSource

COMPUTE_DTYPES = (torch.bfloat16, torch.float32)


def load(
    path: str | os.PathLike[str],
    precision: str = "auto",
    attention: str = "auto",
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    sha256: str | None = None,
) -> Model:
    """Opens a Qwen-Image-2.1 safetensors file, or diffusers' folder of shards.

    precision: "int8", "mxfp8", "int4", "int4-a4", or "exact" for no quantizing. "auto" is a quantized file's own
        format, and "int8" for a float file.
    attention: "8bit" or "exact"; "auto" is "exact" under exact precision, and "8bit" otherwise.
    device: by default the current GPU, or the CPU without one.
    dtype: of activations and unquantized weights. By default bfloat16 on a GPU and float32 on the CPU.
    sha256: refuse the file unless it has this hash.
    """
    return Model(load_denoiser(typed_path(path), precision, attention, device, dtype, sha256=sha256))


def default_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def warn_of_slow_operations(device: torch.device, warn: Callable[[str], None]) -> None:
    if problem := launch_problem(device):
        warn(f"QuickDiT runs on slow torch operations, not on its kernels: {problem}")


def open_denoiser(
    files: ModelFiles,
    precision: str = "auto",
    attention: str = "auto",
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    warn: Callable[[str], None] = logger.warning,
    ops: Operations | None = None,
    ram: Ram | None = None,
) -> Denoiser:
    """Checks the header and reads no weight yet, so that each can go straight to its place with its LoRAs merged.

    The denoiser reads only the files as they are now: a pin that is checked after this call holds for it.
    `ops` runs another generation's path in place of the device's own.
    """
    choices, device = parse_choices(precision, attention), resolve_device(device)
    if (dtype := dtype or default_dtype(device)) not in COMPUTE_DTYPES:
        raise ValueError(f"dtype must be torch.bfloat16 or torch.float32, not {dtype}: activations overflow float16")

    with open_checkpoint(files) as checkpoint:
        config = read_config(checkpoint)
        if choices.precision != "exact":
            check_quantizable(checkpoint, config)
        ops = ops or operations_for(device)
        selection = checked_selection(
            choices, files_precision(checkpoint, config), ops, device, dtype, config.uses, has_rope=True
        )
        for notice in [*selection.notices, *file_notices(checkpoint, config, selection.precision)]:
            warn(notice)
    warn_of_slow_operations(device, warn)
    weights = OffloadedWeights(
        WeightSource(files, config, selection.precision, dtype, ops.tuning), device, ram or Ram()
    )
    return Denoiser(config, weights, selection.applied_to(ops), selection, dtype)


def load_denoiser(path: Path, *args: Any, sha256: str | None = None, **kwargs: Any) -> Denoiser:
    """With every weight read, and on the device if it fits. The other arguments are `open_denoiser`'s."""
    files, pin = find_files(path), parse_pin(sha256)
    denoiser = open_denoiser(files, *args, **kwargs)
    if pin:
        check_pin(files, pin)
    weights = denoiser.weights
    weights.fit(
        available_bytes(weights.device) - weights.workspace_bytes - SLACK if weights.device.type == "cuda" else math.inf
    )
    weights.complete(denoiser.ops)
    return denoiser
