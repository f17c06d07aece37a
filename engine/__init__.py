"""load -> prefill -> step."""

from .loading import load

__all__ = ["load"]
