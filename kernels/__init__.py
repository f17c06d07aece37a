"""Tensors in, tensors out. Each operation is a Triton `kernel.py` beside a torch `twin.py` of the same signature."""

from .attention.grouped import quantized_attention
from .attention.workspace import attention_workspace

__all__ = ["attention_workspace", "quantized_attention"]
