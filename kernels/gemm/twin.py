"""In fp32, which exists on every device, and holds integer sums exactly up to 2^24."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common import e2m1
from ..common.four_bit import FourBitRows, split
from ..common.hadamard import GROUP
from ..common.nibbles import unpack_signed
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


def values_of(a: FourBitRows) -> tuple[Tensor, Tensor]:
    """What they stand for, in fp32: the branch's [M, RANK], and [M, K]."""
    (projected, packed), scales = split(a.codes), a.scales()
    if a.blocks is None:
        values = unpack_signed(packed).unflatten(1, (-1, GROUP)) * scales[:, 1:, None]
    else:
        values = e2m1.decode(packed, unswizzle(a.blocks, slice(0, len(packed)), packed.shape[1] // 8)) * scales[:, 1:]
    return projected * scales[:, :1], values.flatten(1)


def int4_gemm(
    a: FourBitRows, b: Tensor, b_scale: Tensor, out: Tensor, epilogue: Epilogue, vector: Vector = None
) -> None:
    """The same for 4-bit rows, whose branch b's rows [N, RANK + K / 2] start with too."""
    rows, (up, packed) = torch.cat(values_of(a), 1), split(b)

    def product(n: slice) -> Tensor:
        return F.linear(rows, torch.cat([up[n], unpack_signed(packed[n])], 1).float()) * b_scale[n]

    _finish(product, len(b), out, epilogue, vector)


def nvfp4_gemm(
    a: FourBitRows, b: Tensor, b_scale: Tensor, b_blocks: Tensor, out: Tensor, epilogue: Epilogue, vector: Vector = None
) -> None:
    """Likewise, with b's swizzled e4m3 scales."""
    rows, (up, packed) = torch.cat(values_of(a), 1), split(b)

    def product(n: slice) -> Tensor:
        values = e2m1.decode(packed[n], unswizzle(b_blocks, n, packed.shape[1] // 8))
        return F.linear(rows, torch.cat([up[n].float(), values], 1)) * b_scale[n]

    _finish(product, len(b), out, epilogue, vector)
