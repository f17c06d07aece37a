import torch
import torch.nn.functional as F
from torch import Tensor


def norm_rope_(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, rope: Tensor, eps: float) -> None:
    """In place on q and k [S, H, D]. The weights are [D]; `rope` [S, D / 2, 2] has each pair's cosine and sine."""
    cos, sin = rope[:, None].unbind(-1)
    for x, weight in ((q, q_weight), (k, k_weight)):
        normed = F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps)
        even, odd = normed.unflatten(-1, (-1, 2)).unbind(-1)
        x.copy_(torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2))
