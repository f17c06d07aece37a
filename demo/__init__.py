"""A built-in demo model: Qwen-Image-2.1's architecture at 4M parameters, trained to draw coloured shapes."""

from dataclasses import replace
from pathlib import Path

from ..engine.qwen_image21.config import Config
from .prompts import CONTEXT_DIM

__all__: list[str] = []

MODEL_PATH = Path(__file__).with_name("model.safetensors")
PICTURE_SIDE = 64  # pixels; the only size it was trained on
CONFIG = Config(blocks=5, width=256, hidden=512, context_dim=CONTEXT_DIM, fused_mlp=False)


def is_demo(config: Config) -> bool:
    """By its sizes, which survive quantizing and fusing the MLP."""
    return replace(config.fused(), exact_blocks=frozenset()) == CONFIG.fused()
