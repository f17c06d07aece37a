"""In fp32, which exists on every device, and holds integer sums exactly up to 2^24."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from ..common.nibbles import unpack_scaled
from ..fp8.exponents import BLOCK, unswizzle
from ..fp8.twin import widen
from . import SWIGLU_GROUP, Epilogue, Vector

CHUNK = 2048  # weight rows widened to fp32 at a time


def _finish(product: Callable[[slice], Tensor], n: int, out: Tensor, epilogue: Epilogue, vector: Vector) -> None:
    """`product` gives the columns of y for some of the weight's `n` rows."""
    for start in range(0, n, CHUNK):
        y = product(chunk := slice(start, min(start + CHUNK, n)))
        if epilogue is Epilogue.SWIGLU:
            gates, ups = y.unflatten(1, (-1, 2, SWIGLU_GROUP)).unbind(2)
            out[:, start // 2 : chunk.stop // 2] = (F.silu(gates) * ups).flatten(1)
        elif vector is None:
            out[:, chunk] = y
        elif epilogue is Epilogue.ADD_GATED:
            out[:, chunk] += (y * vector[chunk].float()).to(out.dtype)
        else:
            out[:, chunk] = y + vector[chunk].float()


def row_scaled_gemm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, out: Tensor, epilogue: Epilogue, vector: Vector = None
) -> None:
    """y = (a [M, K] * a_scale [M]) @ (b [N, K] * b_scale [N]).T, left in `out` as `epilogue` says; `vector` [N]."""
    rows = a.float()
    _finish(lambda n: F.linear(rows, b[n].float()) * a_scale[:, None] * b_scale[n], len(b), out, epilogue, vector)


def block_scaled_gemm(
    a: Tensor,
    a_swizzled: Tensor,
    b: Tensor,
    b_swizzled: Tensor,
    out: Tensor,
    epilogue: Epilogue,
    vector: Vector = None,
) -> None:
    """The same for MXFP8 operands."""
    blocks = -(-a.shape[1] // BLOCK)
    rows = widen(a, unswizzle(a_swizzled, slice(0, len(a)), blocks))
    _finish(lambda n: F.linear(rows, widen(b[n], unswizzle(b_swizzled, n, blocks))), len(b), out, epilogue, vector)


def int4_gemm(
    a: Tensor,
    a_scales: Tensor,
    projected: Tensor,
    b: Tensor,
    b_multiples: Tensor,
    b_scale: Tensor,
    up: Tensor,
    out: Tensor,
    epilogue: Epilogue,
    vector: Vector = None,
) -> None:
    """The same for packed INT4 operands, plus the bf16 branch `projected` [M, rank] @ `up` [N, rank].T.

    a_scales: fp32 [M, K / 64]. b's scales are `b_multiples`, int8 [N, K / 64], of `b_scale` [N].
    """
    rows = unpack_scaled(a, a_scales)

    def product(n: slice) -> Tensor:
        branch = F.linear(projected.float(), up[n].float())
        return F.linear(rows, unpack_scaled(b[n], b_multiples[n])) * b_scale[n] + branch

    _finish(product, len(b), out, epilogue, vector)
