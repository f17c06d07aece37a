import torch
from torch import Tensor

from ..common.four_bit import Branch, split
from ..common.nibbles import CODEBOOK_GROUP, unpack, unpack_signed


def expand_int4(packed: Tensor, steps: Tensor, codebooks: Tensor) -> Tensor:
    """Codes [N, K / 2] -> int8 [N, K], as stock's W4A8 decodes: level times step, rounded.

    steps: FP8 as bytes [N, K / 16]. codebooks: fp32 [any divisor of N, 16], each for as many consecutive rows.
    """
    levels = codebooks.gather(1, unpack(packed).view(len(codebooks), -1).long()).view(len(packed), -1, CODEBOOK_GROUP)
    grid = levels * steps.view(torch.float8_e4m3fn).float()[..., None]
    return grid.clamp(-127, 127).round().to(torch.int8).flatten(1)


def expand_low_rank(codes: Tensor, gain: Tensor, branch: Branch) -> Tensor:
    """An INT4 weight's rows [N, RANK + K / 2] with their branch added, times `gain` [N], as int8 [N, K]."""
    up, packed = split(codes)
    weight = unpack_signed(packed) + up.float() @ branch.down.float() * branch.scale
    return (weight * gain[:, None]).clamp(-127, 127).round().to(torch.int8)
