"""Per-head RMS norm and rotary position embedding of queries and keys."""

from typing import NamedTuple

from torch import Tensor


class NormRope(NamedTuple):
    """What q or k [S, H, D] has yet to go through."""

    weight: Tensor  # [D]
    table: Tensor  # fp32 [S, D / 2, 2]: each pair's cosine and sine
    eps: float
