"""Rows of 4-bit codes as the GEMMs read them: RANK bytes of the low-rank branch in INT8, then two codes a byte."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..fp8.exponents import swizzled_shape
from .e2m1 import BLOCK
from .hadamard import GROUP
from .tensors import Tensors

RANK, TILE_ROWS = 128, 128


class Branch(NamedTuple):
    """What takes a layer's rotated input to the branch's RANK values."""

    down: Tensor  # int8 [RANK, K]
    scale: Tensor  # fp32 [1]


@dataclass(frozen=True)
class FourBitRows(Tensors):
    """Activations. A row is some groups: the branch, then INT4's of 256 codes, or NVFP4's one.

    After each group's products the sum so far is multiplied by that group's factor, as in Horner's rule. That keeps a
    single sum in the registers. So a group's scale is the product of its own factor and all later ones.
    """

    codes: Tensor  # uint8 [M, RANK + K / 2]
    factors: Tensor  # fp32 [groups, M], whose rows have room for whole tiles
    blocks: Tensor | None  # NVFP4's e4m3 scales, as swizzled bytes
    has_branch: bool  # if not, those bytes are unused, and their factor is 0

    @classmethod
    def empty(cls, m: int, k: int, is_nvfp4: bool, has_branch: bool, device: torch.device) -> "FourBitRows":
        codes = torch.empty(m, RANK + k // 2, dtype=torch.uint8, device=device)
        shape = 2 if is_nvfp4 else 1 + k // GROUP, m + -m % TILE_ROWS
        factors = codes.new_empty(shape, dtype=torch.float32).narrow(1, 0, m)
        blocks = codes.new_empty(math.prod(swizzled_shape(m, k, BLOCK))) if is_nvfp4 else None
        return cls(codes, factors, blocks, has_branch)

    def scales(self) -> Tensor:
        """fp32 [M, groups]."""
        return self.factors.double().flip(0).cumprod(0).flip(0).T.float()

    def set_scales(self, scales: Tensor) -> None:
        self.factors.copy_(torch.cat([scales[:, :-1] / scales[:, 1:], scales[:, -1:]], 1).T)


def split(codes: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of activations or of a weight -> views of the branch's int8 [M, RANK], and of the packed [M, K / 2]."""
    return codes[:, :RANK].view(torch.int8), codes[:, RANK:]
