"""From a file and the user's choices to a model."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...kernels.gpu import resolve_device, usable_bytes
from ...kernels.operations import Operations, operations_for
from ..families import QWEN_IMAGE_21, open_model_file
from ..files.model_files import ModelFiles, find_files, typed_path
from ..files.notices import file_notices, gguf_notices
from ..formats import PRECISIONS
from ..hub.pins import check_pin, parse_pin
from ..log import logger
from ..memory.ram import Ram
from ..memory.weights import OffloadedWeights
from ..selection import COMPUTE_DTYPES, checked_selection, default_dtype, parse_choices, warn_of_slow_operations
from .config import check_quantizable, files_precision, read_config
from .denoiser import Denoiser
from .memory import SLACK
from .model import Model
from .weights import WeightSource


def load(
    path: str | os.PathLike[str],
    precision: str = "auto",
    attention: str = "auto",
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    sha256: str | None = None,
) -> Model:
    """Opens a Qwen-Image-2.1 safetensors or GGUF file, or diffusers' folder of shards.

    precision: as on the loader node. "auto" is a quantized file's own format, and "int8" for a float file.
        "fastest" takes 4 bits on an RTX card, which changes the picture.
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
    ops: Operations | None = None,
    ram: Ram | None = None,
) -> Denoiser:
    """Checks the header and reads no weight yet, so that each can go straight to its place with its LoRAs merged.

    The denoiser reads only the files as they are now: a pin that is checked after this call holds for it.
    `ops` runs another generation's kernels in place of the device's own.
    """
    choices, device = parse_choices(precision, attention), resolve_device(device)
    if (dtype := dtype or default_dtype(device)) not in COMPUTE_DTYPES:
        raise ValueError(f"dtype must be torch.bfloat16 or torch.float32, not {dtype}: activations overflow float16")

    with open_model_file(files) as checkpoint:
        config = read_config(checkpoint)
        if choices.attention != "auto":
            config = replace(config, exact_blocks=frozenset())
        if not choices.names_precision or PRECISIONS[choices.precision].QUANTIZES:
            check_quantizable(checkpoint, config)
        ops = ops or operations_for(device)
        selection = checked_selection(
            choices, files_precision(checkpoint, config), ops, device, dtype, config.uses, has_rope=True
        )
        of_file = file_notices(checkpoint, config.sources(), QWEN_IMAGE_21.is_ours, selection.precision)
        linears = list(filter(QWEN_IMAGE_21.is_ours, config.layer_shapes()))
        of_file += gguf_notices(checkpoint, selection.precision, lambda chosen: dict.fromkeys(linears, chosen))
        for notice in [*selection.notices, *of_file]:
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
    weights.fit(usable_bytes(weights.device) - weights.workspace_bytes - SLACK)
    weights.complete(denoiser.ops)
    return denoiser
