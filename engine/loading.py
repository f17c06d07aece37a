"""From a file and the user's choices to a model."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ..kernels.hadamard import GROUP
from ..kernels.operations import launch_problem
from .files.checkpoint import Checkpoint, open_checkpoint
from .files.pins import check_pin
from .log import logger
from .model import Model
from .qwen_image21.config import Config, read_config
from .qwen_image21.denoiser import Denoiser
from .qwen_image21.weights import read_block, read_ends
from .residency import RAM, Movable, Residency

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
    """Opens a Qwen-Image-2.1 safetensors file.

    precision: "int8", or "exact" for no quantizing; "auto" is "int8".
    attention: "8bit" or "exact"; "auto" is "exact" under exact precision, and "8bit" otherwise.
    device: by default the current GPU, or the CPU without one.
    dtype: of activations and unquantized weights. By default bfloat16 on a GPU and float32 on the CPU.
    sha256: refuse the file unless it has this hash.
    """
    return Model(load_denoiser(Path(path), precision, attention, device, dtype, sha256))


def load_denoiser(
    path: Path,
    precision: str = "auto",
    attention: str = "auto",
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    sha256: str | None = None,
    *,
    resident: bool = True,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    warn: Callable[[str], None] = logger.warning,
) -> Denoiser:
    """Unless `resident`, each block is prepared on the device and then waits in RAM for the host to make room."""
    precision = _choice("precision", precision, PRECISIONS, auto="int8")
    attention = _choice("attention", attention, ATTENTIONS, auto="exact" if precision == "exact" else "8bit")
    device = _indexed_device(device)
    dtype = dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be torch.bfloat16 or torch.float32, not {dtype}: activations overflow float16")

    with open_checkpoint(path.expanduser()) as checkpoint:
        check_pin(path.expanduser(), sha256)
        config = read_config(checkpoint)
        if precision == "int8" and (config.width % GROUP or config.hidden % GROUP):
            widths = f"{config.width} and {config.hidden}"
            raise checkpoint.error(f"int8 needs widths in multiples of {GROUP}, not {widths}. Use precision 'exact'")
        for notice in _notices(checkpoint, config, precision, device):
            warn(notice)
        home = device if resident else RAM
        parts: list[Movable] = [read_ends(checkpoint, device, dtype).to(home)]
        for index in range(config.blocks):
            parts.append(read_block(checkpoint, config, index, precision, device, dtype).to(home))
            on_progress(index + 1, config.blocks)
    denoiser = Denoiser(config, Residency(parts, device, resident), precision, attention, dtype)
    logger.info("QuickDiT loaded %s: %s", path.name, denoiser.describe())
    return denoiser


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


def _notices(checkpoint: Checkpoint, config: Config, precision: str, device: torch.device) -> list[str]:
    """Each way in which the model will not run as its file, or its user, might expect."""

    def some(names: list[str]) -> str:
        return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

    shapes, notices = config.layer_shapes(), []
    if problem := launch_problem(device):
        notices.append(f"QuickDiT runs on slow torch operations, not on its kernels: {problem}")
    if unread := checkpoint.unread_keys(list(shapes)):
        notices.append(f"QuickDiT ignores these tensors of {checkpoint.name}: {some(unread)}")
    linears = [name for name, shape in shapes.items() if name.startswith("transformer_blocks.") and len(shape) == 2]
    if precision == "int8" and any(map(checkpoint.is_quantized, linears)):
        spared = [n for n in linears if not checkpoint.is_quantized(n) or checkpoint.wants_float_activations(n)]
        if spared:
            notices.append(f"QuickDiT runs these as int8, though {checkpoint.name} keeps them in float: {some(spared)}")
    return notices
