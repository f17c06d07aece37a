"""A node pack for tests."""

from . import attention, hooks, loading, ltx, memory, newer_comfyui, qwen
from .registry import NODE_CLASS_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "attention", "hooks", "loading", "ltx", "memory", "newer_comfyui", "qwen"]
