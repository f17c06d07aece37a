"""Qwen-Image-2.1's text encoder and VAE at their real sizes, with random weights, as a folder for `--model`."""

from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLQwenImage21
from transformers import AutoModelForImageTextToText

from ..engine.qwen_image21.benchmark.random_model import DTYPE
from ..tests.support.tiny_pipeline import save_pipeline, text_encoder_config, tiny_processor

# Qwen3-VL-8B. Its vision tower has transformers' default sizes.
TEXT = {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
}
VISION: dict[str, Any] = {"out_hidden_size": 4096}
VAE: dict[str, Any] = {}  # the class's defaults


def random_text_encoder_and_vae(device: torch.device) -> tuple[Any, Any]:
    """Made on the device, since a CPU takes minutes for so many random numbers."""
    torch.manual_seed(0)
    with device:
        config = text_encoder_config(tiny_processor(), TEXT, VISION)
        return AutoModelForImageTextToText.from_config(config, dtype=DTYPE), AutoencoderKLQwenImage21(**VAE).to(DTYPE)


def write_random_pipeline(folder: Path, device: torch.device) -> Path:
    """It has no transformer. A token of its prompts is a byte."""
    return save_pipeline(folder, *random_text_encoder_and_vae(device), transformer=None)
