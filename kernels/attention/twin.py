import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.hadamard import sylvester
from ..common.rounding import round_to_int8
from ..rope import NormRope
from ..rope.twin import normed_and_rotated
from . import segments
from .segments import (
    GOLDEN_STEP,
    NEGLIGIBLE_MEAN,
    SAMPLES,
    SMALLEST_VALUE_SCALE,
    TILE,
    ZERO_IS_NEAR,
    KeySegment,
    score_scale,
)
from .workspace import allocate, key_regions

QUERY_CHUNK = 512  # queries scored at a time, which keeps memory linear in the length


def _rotate(x: Tensor) -> Tensor:
    return x.bfloat16().float() @ sylvester(x.shape[-1], x.device).float()


def _heads_of(x: Tensor) -> list[Tensor]:
    """Views [S, D]. Taken one at a time, a head gives the same bits in any group."""
    return [head for row in (x.unbind(1) if x.ndim == 4 else [x]) for head in row.unbind(1)]


def _in_float(x: Tensor, norm_rope: NormRope | None) -> Tensor:
    return x.float().contiguous() if norm_rope is None else normed_and_rotated(x[:, None], norm_rope)[:, 0]


def quantize_keys(k: Tensor, v: Tensor, norm_rope: NormRope | None = None, mask: Tensor | None = None) -> KeySegment:
    """k and v [S, H, D] or [S, B, H, D]. `mask` [B, S] is true where a key counts; only a target may have one."""
    tensors = allocate(key_regions(k.shape[1:-1].numel(), len(k), k.shape[-1]), k.device)
    segment = KeySegment.of(tensors, len(k), None if mask is None else mask.sum(1, dtype=torch.int32))
    sample = torch.arange(1, SAMPLES + 1, device=k.device) * GOLDEN_STEP % 2**32

    def tiles_of(x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, segment.keys.shape[1] * TILE - len(x))).view(-1, TILE, x.shape[1])

    for head, (head_k, head_v) in enumerate(zip(_heads_of(k), _heads_of(v), strict=True)):
        keys, values = _in_float(head_k, norm_rope), _in_float(head_v, None)
        if mask is not None:
            kept = mask[head // k.shape[-2]]
            keys, values = (x[kept] if kept.any() else torch.zeros_like(x[:1]) for x in (keys, values))
        segment.key_mean[head] = keys[sample * len(keys) >> 32].mean(0)
        codes, segment.key_scale[head] = round_to_int8(_rotate(tiles_of(keys - segment.key_mean[head])), (1, 2))
        segment.keys[head] = segments.store_keys(codes)

        mean, low, high = values.mean(0), values.amin(0), values.amax(0)
        mean[mean.abs() < (high - low) * NEGLIGIBLE_MEAN] = 0
        reach = torch.maximum(high - mean, mean - low)
        keeps_zero = (mean != 0) & (mean.abs() < ZERO_IS_NEAR * reach)
        scale = torch.where(keeps_zero, reach / 126.5, reach / 127).clamp_min(SMALLEST_VALUE_SCALE)
        mean = torch.where(keeps_zero, (mean / scale).round() * scale, mean)
        segment.values[head] = segments.store_values(tiles_of((values - mean) * (1 / scale)).round().to(torch.int8))
        segment.value_mean[head], segment.value_scale[head] = mean, scale
    return segment


class _Head(NamedTuple):
    """One head of a segment, in fp32, and without the tiles that a mask leaves unused."""

    keys: Tensor  # [tiles, TILE, D]
    key_scale: Tensor
    values: Tensor  # [tiles, TILE, D]
    value_scale: Tensor
    value_mean: Tensor
    length: int


def _head_of(segment: KeySegment, head: int) -> _Head:
    counts = segment.counts
    count = segment.length if counts is None else int(counts[head * len(counts) // len(segment.keys)])
    tiles = slice(max(1, -(-count // TILE)))
    keys, values = segments.load_keys(segment.keys[head, tiles]), segments.load_values(segment.values[head, tiles])
    scales = segment.value_scale[head], segment.value_mean[head]
    return _Head(keys.float(), segment.key_scale[head, tiles], values.float(), *scales, count)


def _attend_to(head: _Head, codes: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The result [S, D] over one segment, and the base-2 logarithm of its softmax's denominator [S]."""
    if not head.length:
        return torch.zeros_like(codes), torch.full_like(scale, -math.inf)
    scores = torch.einsum("sd,ntd->snt", codes, head.keys).mul_((scale[:, None] * head.key_scale)[..., None])
    tile_tops = scores.amax(2, keepdim=True)
    weights = scores.sub_(tile_tops).exp2_().mul_(255)
    top = tile_tops.amax(1, keepdim=True)
    factors = torch.exp2(tile_tops - top)
    mass = (weights * factors).flatten(1)[:, : head.length].sum(1)
    sums = weights.round_().mul_(factors).flatten(1) @ head.values.flatten(0, 1)
    return sums / mass[:, None] * head.value_scale + head.value_mean, top.flatten() + mass.log2()


def attend(
    q: Tensor,
    prefix: KeySegment | None,
    target: KeySegment,
    out: Tensor,
    norm_rope: NormRope | None = None,
    scale: float | None = None,
) -> None:
    """Softmax attention over the keys of both segments, from q into `out`, each [S, H, D] or [S, B, H, D].

    q is rounded to INT8, and each tile's weights to 0..255 against that tile's top score. The denominator is the sum of
    the unrounded weights. `scale` multiplies the scores: by default 1 / sqrt(D).
    """
    head_dim, scale = q.shape[-1], score_scale(q.shape[-1], scale)
    for head, (head_q, head_out) in enumerate(zip(_heads_of(q), _heads_of(out), strict=True)):
        of_target, of_prefix = _head_of(target, head), prefix and _head_of(prefix, head)
        for rows, out_rows in zip(
            *(x.split(QUERY_CHUNK) for x in (_in_float(head_q, norm_rope), head_out)), strict=True
        ):
            codes, steps = round_to_int8(_rotate(rows))
            queries = codes.float(), steps * (scale / head_dim)  # the rotation scales a product by D
            result, size = _attend_to(of_target, *queries)
            if prefix and of_prefix:
                earlier, earlier_size = _attend_to(of_prefix, *queries)
                bias = (rows * (prefix.key_mean[head] - target.key_mean[head])).sum(1) * scale
                lead = (earlier_size + bias - size)[:, None] * math.log(2)
                result = earlier * lead.sigmoid() + result * (-lead).sigmoid()
            out_rows.copy_(result)
