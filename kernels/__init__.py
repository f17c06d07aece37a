"""Tensors in, tensors out. Each operation has a kernel, in Triton or CUDA C++, and a twin of it in torch."""

from .attention.grouped import quantized_attention
from .attention.workspace import attention_workspace
from .mxfp8_tensor import MXFP8Tensor, ensure_mxfp8_scale_dtype, mxfp8_gemm, validate_mxfp8_tensor

__all__ = [
    "MXFP8Tensor",
    "attention_workspace",
    "ensure_mxfp8_scale_dtype",
    "mxfp8_gemm",
    "quantized_attention",
    "validate_mxfp8_tensor",
]
