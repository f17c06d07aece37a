import torch
import torch.nn.functional as F
from torch import Tensor

from ..hadamard import convrot_factor
from ..rounding import round_to_int8


def rotate_quantize(
    x: Tensor, modulation: Tensor | None, eps: float, file_order: bool = False
) -> tuple[Tensor, Tensor]:
    """x [M, K] -> int8 codes [M, K], and fp32 scales [M].

    Each group is transposed (see `transpose_groups`), unless `file_order` spends a little time to undo that.
    With a `modulation` [K], x first becomes LayerNorm(x) * (1 + modulation).
    """
    rows = x.float()
    if modulation is not None:
        rows = F.layer_norm(rows, rows.shape[1:], eps=eps) * (1 + modulation.float())
    factor = convrot_factor(x.device, torch.float32)
    groups = rows.reshape(-1, 16, 16).bfloat16().float() @ factor
    groups = groups.transpose(1, 2).bfloat16().float() @ factor
    return round_to_int8((groups.mT if file_order else groups).reshape(x.shape))
