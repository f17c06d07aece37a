"""A node pack for tests."""

from . import attention, families, hooks, layers, loading, ltx, memory, newer_comfyui, qwen, sizes, sweep
from .registry import NODE_CLASS_MAPPINGS

__all__ = [
    "NODE_CLASS_MAPPINGS",
    "attention",
    "families",
    "hooks",
    "layers",
    "loading",
    "ltx",
    "memory",
    "newer_comfyui",
    "qwen",
    "sizes",
    "sweep",
]
