from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common import e2m1
from ..common.four_bit import RANK, Branch, FourBitRows
from ..common.hadamard import GROUP, convrot_factor
from ..common.nibbles import pack
from ..common.rounding import SMALLEST_PEAK, round_to_int8
from ..fp8.exponents import swizzle
from . import LEAST_STEP, ROW_PEAK, STEP_OVER_RMS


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


def _four_bit_rows(
    x: Tensor, packed: Tensor, steps: Tensor, blocks: Tensor | None, branch: Branch | None
) -> FourBitRows:
    rows = FourBitRows.empty(len(x), x.shape[1], blocks is not None, branch is not None, x.device)
    projected, scale = x.new_zeros(len(x), RANK), x.new_zeros(len(x))
    if branch:
        codes, x_scale = round_to_int8(_rotated(x, True))
        projected, scale = round_to_int8(F.linear(codes.float(), branch.down.float()))
        scale = scale * branch.scale * x_scale
    torch.cat([projected.to(torch.int8).view(torch.uint8), packed], 1, out=rows.codes)
    rows.set_scales(torch.cat([scale[:, None], steps], 1))
    return replace(rows, blocks=blocks)


def quantize_int4(x: Tensor, modulation: Tensor | None, eps: float, branch: Branch | None) -> FourBitRows:
    """`modulated` x [M, K], rotated in the files' order, under a step for each rotated group."""
    groups = _rotated(x := modulated(x, modulation, eps), True).unflatten(1, (-1, GROUP))
    squares = groups.square().mean(2)
    least = (squares.mean(1, keepdim=True).sqrt() * (x.shape[1] * LEAST_STEP)).clamp_min(SMALLEST_PEAK)
    steps = torch.minimum(groups.abs().amax(2) / 7, squares.sqrt() * STEP_OVER_RMS).maximum(least)
    return _four_bit_rows(x, pack((groups / steps[..., None]).clamp(-8, 7).round().flatten(1)), steps, None, branch)


def quantize_nvfp4(x: Tensor, modulation: Tensor | None, eps: float, branch: Branch | None) -> FourBitRows:
    """`modulated` x [M, K], not rotated. Each row has a step of its own, so that it does not depend on the others.

    A block's peak goes to the level 6 or to the level 4, whichever errs less.
    """
    steps = ((x := modulated(x, modulation, eps)).abs().amax(1, keepdim=True) / ROW_PEAK).clamp_min(SMALLEST_PEAK)
    blocks = (x / steps).unflatten(1, (-1, e2m1.BLOCK))
    peaks = blocks.abs().amax(2, keepdim=True)
    scales = e2m1.best_scales(blocks, (e2m1.scale_bytes(peaks / top) for top in (6, 4)))
    return _four_bit_rows(x, e2m1.encode(blocks, scales), steps, swizzle(scales[..., 0]), branch)
