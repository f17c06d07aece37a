"""From a Qwen-Image-2.1 file to a MODEL on our engine."""

from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP

from ...engine.files.model_files import ModelFiles
from ...engine.log import logger
from ...engine.qwen_image21.loading import open_denoiser
from ..common.job_report import SELECTION, described
from ..common.lora_checks import watch_bypass_loras
from ..common.messages import warn
from .memory import ComfyUIRam
from .model import QuickDiTModel, compute_dtype, prepare_job
from .patcher import QuickDiTPatcher


def open_qwen_image21(files: ModelFiles, precision: str, attention: str, **_comfyui_options: Any) -> QuickDiTPatcher:
    """Reads headers only. The weights are read when a sampler first needs them, with its LoRAs."""
    device = comfy.model_management.get_torch_device()
    denoiser = open_denoiser(files, precision, attention, device, compute_dtype(device), warn, ram=ComfyUIRam())
    patcher = QuickDiTPatcher(QuickDiTModel(denoiser), device, torch.device("cpu"))
    patcher.cached_patcher_init = (open_qwen_image21, (files, precision, attention))
    patcher.add_wrapper(WrappersMP.PREPARE_SAMPLING, prepare_job)
    watch_bypass_loras(patcher)
    patcher.set_attachments(SELECTION, described(denoiser.selection))
    logger.info("QuickDiT opened %s: %s", files.name, denoiser.describe(denoiser.selection.attention))
    return patcher
