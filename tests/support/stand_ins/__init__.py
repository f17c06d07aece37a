"""A node pack for tests."""

from . import attention, ltx, qwen
from .registry import NODE_CLASS_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "attention", "ltx", "qwen"]
