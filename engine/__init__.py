"""load -> prefill -> step."""

from .qwen_image21.loading import load

__all__ = ["load"]
