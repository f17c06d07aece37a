"""From a model's files to a MODEL: what every loader node does."""

from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sd
import comfy.utils
import torch
from comfy_api.latest import io

from ..engine.files.checkpoint import open_checkpoint
from ..engine.files.model_files import ModelFiles, find_files
from ..engine.files.pins import Identity, check_pin, parse_pin
from ..engine.files.tensor_file import SUFFIXES
from ..engine.loading import DTYPES, open_denoiser
from ..engine.log import logger
from ..kernels.operations import launch_problem
from .changes import opened_files
from .host_model import QuickDiTModel
from .notices import show, warn
from .patcher import QuickDiTPatcher


def open_patcher(files: ModelFiles, precision: str, attention: str) -> QuickDiTPatcher:
    """Reads headers only. The weights are read when a sampler first needs them, with its LoRAs."""
    device = comfy.model_management.get_torch_device()
    dtype = comfy.model_management.unet_dtype(device, supported_dtypes=list(DTYPES))
    if dtype not in DTYPES:
        warn(f"QuickDiT computes in bfloat16, not in the {dtype} that ComfyUI was started with.")
        dtype = torch.bfloat16
    denoiser = open_denoiser(files, precision, attention, device, dtype, warn)
    patcher = QuickDiTPatcher(QuickDiTModel(denoiser), device, torch.device("cpu"))
    patcher.cached_patcher_init = (_open_again, (files, precision, attention, None))
    logger.info("QuickDiT opened %s: %s", files.name, denoiser.describe())
    return patcher


def _open_again(files: ModelFiles, precision: str, attention: str, pin: str | None, **_host: Any) -> QuickDiTPatcher:
    """For ComfyUI's multi-GPU nodes."""
    patcher = open_patcher(files, precision, attention)
    check_pin(files, pin)
    patcher.cached_patcher_init = (_open_again, (files, precision, attention, pin))
    return patcher


def _verify(files: ModelFiles, pin: str | None) -> Identity:
    identity = check_pin(files, pin, comfy.utils.ProgressBar(1).update_absolute)
    if identity.doubt:
        warn(identity.doubt)
    return identity


def _hand_over(files: ModelFiles, problem: str) -> Any:
    # The stock loader would take a lone shard for a model, and unpickle a file of another suffix.
    if files.shard_index or files.weights[0].suffix.lower() not in SUFFIXES:
        return None
    try:
        model = comfy.sd.load_diffusion_model(str(files.weights[0]))
    except Exception as error:
        warn(f"QuickDiT tried ComfyUI's own loader, which cannot open {files.name}: {error}")
        return None
    warn(f"QuickDiT handed {files.name} to ComfyUI's own loader, because its kernels cannot run here: {problem}")
    return model


def load_pinned(path: Path, precision: str, attention: str, sha256: str) -> io.NodeOutput:
    files, pin, model = find_files(path), parse_pin(sha256), None
    opened_files.add(files.paths)
    if precision == "auto" and (problem := launch_problem(comfy.model_management.get_torch_device())):
        with open_checkpoint(files):  # proves that it is no pickle
            identity = _verify(files, pin)
        model = _hand_over(files, problem)
    if model is None:
        model = open_patcher(files, precision, attention)  # first, since a wrong file fails here at once
        identity = _verify(files, pin)
        model.cached_patcher_init = (_open_again, (files, precision, attention, identity.sha256))
    report = f"{files.name} is {identity}. SHA-256{', as pinned' if pin else ' to pin'}: {identity.sha256}"
    show(report)
    return io.NodeOutput(model, ui={"text": [report], "sha256": [identity.sha256]})
