import torch
import torch.nn.functional as F
from torch import Tensor

from . import NormRope


def normed_and_rotated(x: Tensor, norm_rope: NormRope) -> Tensor:
    """x [S, H, D] -> fp32."""
    cos, sin = norm_rope.table[:, None].unbind(-1)
    normed = F.rms_norm(x.float(), x.shape[-1:], norm_rope.weight.float(), norm_rope.eps)
    even, odd = normed.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def norm_rope_(x: Tensor, norm_rope: NormRope) -> None:
    """In place on q or k [S, H, D]."""
    x.copy_(normed_and_rotated(x, norm_rope))
