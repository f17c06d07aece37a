import torch
from torch import Tensor

from ..common.nibbles import CODEBOOK_GROUP, unpack, unpack_scaled


def expand_int4(packed: Tensor, steps: Tensor, codebooks: Tensor) -> Tensor:
    """Codes [N, K / 2] -> int8 [N, K], as stock's W4A8 decodes: level times step, rounded.

    steps: FP8 as bytes [N, K / 16]. codebooks: fp32 [any divisor of N, 16], each for as many consecutive rows.
    """
    levels = codebooks.gather(1, unpack(packed).view(len(codebooks), -1).long()).view(len(packed), -1, CODEBOOK_GROUP)
    grid = levels * steps.view(torch.float8_e4m3fn).float()[..., None]
    return grid.clamp(-127, 127).round().to(torch.int8).flatten(1)


def expand_low_rank(
    packed: Tensor, multiples: Tensor, scale: Tensor, up: Tensor, down: Tensor, int8_scale: Tensor
) -> Tensor:
    """The weight that a `LowRankInt4` stands for, as int8 [N, K] under `int8_scale` [N]."""
    weight = unpack_scaled(packed, multiples) * scale[:, None] + up.float() @ down.float()
    return (weight * (1 / int8_scale[:, None])).clamp(-127, 127).round().to(torch.int8)
