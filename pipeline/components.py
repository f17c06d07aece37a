"""A checked folder as diffusers' pipeline, without a transformer."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLQwenImage21, QwenImage21Pipeline
from transformers import Qwen3VLForConditionalGeneration, Qwen3VLProcessor

from ..engine.log import in_one_line, some


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """On a damaged file the libraries raise errors of every kind, and most do not name it."""
    try:
        yield
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else in_one_line(error)
        raise ValueError(f"cannot use {path}: {reason}") from None


def _whole_model(kind: Any, folder: Path, **options: Any) -> Any:
    """The libraries would go on with random values for a missing weight."""
    with reading(folder):
        model, report = kind.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **options)
        if missing := sorted(set(report["missing_keys"]) - {"lm_head.weight"}):
            raise ValueError(f"it lacks the weights {some(missing)}. Download it again")
    return model


def load_pipeline(folder: Path, dtype: torch.dtype) -> Any:
    with reading(folder / "processor"):  # left to itself, transformers offers to run the folder's code
        processor = Qwen3VLProcessor.from_pretrained(folder / "processor", trust_remote_code=False)
    # A config may name an attention kernel to download.
    encoder = _whole_model(
        Qwen3VLForConditionalGeneration, folder / "text_encoder", dtype=dtype, attn_implementation="sdpa"
    )
    encoder.lm_head = torch.nn.Identity()  # 1.2 GiB, for logits that nothing reads
    vae = _whole_model(AutoencoderKLQwenImage21, folder / "vae", dtype=dtype)
    with reading(folder):
        return QwenImage21Pipeline.from_pretrained(
            folder, processor=processor, text_encoder=encoder, vae=vae, transformer=None
        )
