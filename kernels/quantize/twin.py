import torch
import torch.nn.functional as F
from torch import Tensor

from ..hadamard import convrot_factor
from ..rounding import round_to_int8


def rotate_quantize(x: Tensor, modulation: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """x [M, K] -> int8 codes [M, K], each group transposed (see `transpose_groups`), and fp32 scales [M].

    With a `modulation` [K], x first becomes LayerNorm(x) * (1 + modulation).
    """
    rows = x.float()
    if modulation is not None:
        rows = F.layer_norm(rows, rows.shape[1:], eps=eps) * (1 + modulation.float())
    factor = convrot_factor(x.device, torch.float32)
    groups = rows.reshape(-1, 16, 16).bfloat16().float() @ factor
    groups = groups.transpose(1, 2).bfloat16().float() @ factor
    return round_to_int8(groups.reshape(x.shape))
