import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantize.twin import modulated
from .exponents import BLOCK, exponents_of, powers_of, swizzle

FP8 = torch.float8_e4m3fn


def under_exponents(x: Tensor) -> tuple[Tensor, Tensor]:
    """fp32 [..., n] -> the same scaled into FP8's range, not yet rounded, and the exponents [...] that undo it."""
    peaks = x.abs().amax(-1, keepdim=True)
    exponents = exponents_of(peaks)
    return (x * powers_of(254 - exponents.int())).where(peaks != 0, 0), exponents[..., 0]


def widen(codes: Tensor, exponents: Tensor) -> Tensor:
    """FP8 [N, K] and its exponents [N, ceil(K / 32)], unswizzled -> fp32 [N, K]."""
    return codes.float() * powers_of(exponents).repeat_interleave(BLOCK, 1)[:, : codes.shape[1]]


def quantize_fp8(x: Tensor, modulation: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """`modulated` x [M, K] -> FP8 codes [M, K], and fp32 scales [M]: MXFP8 as `fold_exponents` would leave it."""
    values, exponents = under_exponents(modulated(x, modulation, eps))
    return values.to(FP8), powers_of(exponents)


def quantize_mxfp8(x: Tensor, modulation: Tensor | None, eps: float, codes: Tensor, swizzled: Tensor) -> None:
    """`modulated` x [M, K] into FP8 `codes` [M, K] and all of the flat bytes `swizzled`, padding included."""
    padded = F.pad(modulated(x, modulation, eps), (0, -x.shape[1] % BLOCK))
    values, exponents = under_exponents(padded.unflatten(1, (-1, BLOCK)))
    codes.copy_(values.flatten(1)[:, : x.shape[1]])
    swizzled.copy_(swizzle(exponents))


def fold_exponents(codes: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor]:
    """MXFP8 [N, K], with unswizzled exponents -> FP8 codes [N, K] under one fp32 scale a row [N].

    Exact, but for values that are under 2^-14 of their row's largest.
    """
    top = exponents.amax(1, keepdim=True)
    return widen(codes, (exponents.int() - top + 127).clamp_min(0)).to(FP8), powers_of(top[:, 0])
