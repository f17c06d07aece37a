import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.hadamard import convrot_factor
from ..common.nibbles import INT4_GROUP, pack
from ..common.rounding import SMALLEST_PEAK, round_to_int8
from . import INT4_PEAK


def modulated(x: Tensor, modulation: Tensor | None, eps: float) -> Tensor:
    """x [M, K] in fp32. With a `modulation` [K], as LayerNorm(x) * (1 + modulation)."""
    if modulation is None:
        return x.float()
    return F.layer_norm(x.float(), x.shape[1:], eps=eps) * (1 + modulation.float())


def _rotated(x: Tensor, file_order: bool) -> Tensor:
    factor = convrot_factor(x.device, torch.float32)
    groups = x.reshape(-1, 16, 16).bfloat16().float() @ factor
    groups = groups.transpose(1, 2).bfloat16().float() @ factor
    return (groups.mT if file_order else groups).reshape(x.shape)


def rotate_quantize(
    x: Tensor, modulation: Tensor | None, eps: float, file_order: bool = False
) -> tuple[Tensor, Tensor]:
    """`modulated` x [M, K] -> int8 codes [M, K], and fp32 scales [M].

    Each group is transposed (see `transpose_groups`), unless `file_order` spends a little time to undo that.
    """
    return round_to_int8(_rotated(modulated(x, modulation, eps), file_order))


def quantize_int4(x: Tensor, modulation: Tensor | None, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`modulated` x [M, K] -> packed codes [M, K / 2], fp32 scales [M, K / 64], and the bf16 rows that they stand for.

    All rotated, in the files' order.
    """
    rotated = _rotated(modulated(x, modulation, eps), True).bfloat16()
    groups = rotated.float().unflatten(1, (-1, INT4_GROUP))
    peaks = groups.abs().amax(2)
    codes = (groups * (INT4_PEAK / peaks.clamp_min(SMALLEST_PEAK))[..., None]).clamp(-7, 7).round()
    return pack(codes.flatten(1)), peaks / INT4_PEAK, rotated
