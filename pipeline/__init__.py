"""Pictures without ComfyUI. diffusers and Ray are optional extras, which importing this package does not need."""

import os
from typing import TYPE_CHECKING

import torch

from ..engine.files.model_files import typed_path
from ..engine.qwen_image21.loading import load_denoiser
from .extras import require_extra

if TYPE_CHECKING:
    from .transformer import QuickDiTTransformer

__all__ = ["load_transformer"]


def load_transformer(
    path: str | os.PathLike[str],
    precision: str = "auto",
    attention: str = "auto",
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    sha256: str | None = None,
) -> "QuickDiTTransformer":
    """A `transformer=` for diffusers' `QwenImage21Pipeline`. The arguments are those of `quickdit.engine.load`."""
    require_extra("pipeline")
    from .transformer import QuickDiTTransformer

    return QuickDiTTransformer(load_denoiser(typed_path(path), precision, attention, device, dtype, sha256=sha256))
