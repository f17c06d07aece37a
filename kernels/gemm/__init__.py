"""Quantized matrix products, with what follows them in a block folded into the epilogue."""

from enum import IntEnum

import torch
from torch import Tensor

from ..common.cuda_launcher import aligned

# A SwiGLU weight alternates this many gate rows with as many up rows, so one thread holds both halves of a product.
SWIGLU_GROUP = 64
Vector = Tensor | None  # [N]: an epilogue's gate or bias


class Epilogue(IntEnum):
    STORE = 0  # out = y
    SWIGLU = 1  # out = silu(y's gate half) * y's up half
    ADD_GATED = 2  # out += vector * y
    BIASED = 3  # out = y + vector


def in_epilogue_order(rows: Tensor, epilogue: Epilogue) -> Tensor:
    """Anything [N, ...] that goes with a weight's rows, which for SwiGLU come gate rows first."""
    return (
        rows.unflatten(0, (2, -1, SWIGLU_GROUP)).transpose(0, 1).flatten(0, 2) if epilogue is Epilogue.SWIGLU else rows
    )


def in_file_order(y: Tensor, epilogue: Epilogue) -> Tensor:
    """y [M, N] from a weight whose rows were `in_epilogue_order`."""
    if epilogue is not Epilogue.SWIGLU:
        return y
    words = y.unflatten(1, (-1, 2, SWIGLU_GROUP)).view(torch.int64)  # torch copies one element a thread
    return words.transpose(1, 2).flatten(1).view(y.dtype)


def checked_sizes(a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue, depth: int) -> tuple[int, int, int]:
    """M, N and K, which must be a multiple of `depth`."""
    (m, k), n = a.shape, b.shape[0]
    if b.shape[1] != k or k % depth or out.shape != (m, n // 2 if epilogue is Epilogue.SWIGLU else n):
        raise ValueError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)} transposed into {tuple(out.shape)}")
    if not (a.is_contiguous() and b.is_contiguous() and out.stride(1) == 1):
        raise ValueError(f"a, b and out need dense rows: got strides {a.stride()}, {b.stride()}, {out.stride()}")
    return m, n, k


def checked_scale(scale: Tensor, operand: Tensor) -> Tensor:
    """As the CUDA kernels read it."""
    if scale.dtype != torch.float32 or scale.device != operand.device or scale.shape[0] < operand.shape[0]:
        raise ValueError(f"the scales must be float32 on {operand.device}, one for each row")
    return aligned(scale)


def checked_vector(vector: Vector, out: Tensor, epilogue: Epilogue) -> Tensor | None:
    """As the CUDA kernels read it, in out's type."""
    if epilogue not in (Epilogue.ADD_GATED, Epilogue.BIASED):
        return None
    if vector is None or vector.device != out.device or vector.shape[0] < out.shape[1]:
        raise ValueError(f"{epilogue.name} needs a vector of {out.shape[1]} on {out.device}")
    return aligned(vector, out.dtype)
