import torch
import torch.nn.functional as F
from torch import Tensor

from ..gpu import Tuning
from ..hadamard import sylvester
from ..rounding import round_to_int8
from .runs import SMALLEST_VALUE_SCALE, VALUE_PEAK, WEIGHT_BOOST, KeyRun, Queries, operand_order, score_scale

QUERY_PANEL = 512  # queries scored at a time, which keeps memory linear in the length


def _rotate(x: Tensor) -> Tensor:
    return x.bfloat16().float() @ sylvester(x.shape[-1], x.device).float()


def quantize_keys(k: Tensor, v: Tensor, *, tuning: Tuning) -> KeyRun:
    """k and v [S, H, D]."""
    length, tile = len(k), tuning.attention.keys

    def centred_tiles(x: Tensor) -> tuple[Tensor, Tensor]:
        mean = x.float().mean(0)
        return F.pad((x - mean).transpose(0, 1), (0, 0, 0, -length % tile)).unflatten(1, (-1, tile)), mean

    (keys, key_mean), (values, value_mean) = centred_tiles(k), centred_tiles(v)  # [H, tiles, T, D], [H, D]
    keys, key_scale = round_to_int8(_rotate(keys), (2, 3))
    value_scale = (values.abs().amax((1, 2)) / VALUE_PEAK).clamp_min(SMALLEST_VALUE_SCALE)
    values = (values * (1 / value_scale)[:, None, None])[:, :, operand_order(tile, tuning.value_dtype)]
    values = values.transpose(2, 3).contiguous().to(tuning.value_dtype)
    return KeyRun(keys.contiguous(), key_scale.contiguous(), key_mean, values, value_scale, value_mean, length)


def quantize_queries(q: Tensor, prefix: KeyRun | None, target: KeyRun) -> Queries:
    """q [S, H, D], to meet these two runs."""
    head_dim = q.shape[-1]
    q = q.transpose(0, 1).float().contiguous()
    codes, scale = round_to_int8(_rotate(q))
    shift = (prefix or target).key_mean - target.key_mean
    bias = (q * shift[:, None]).sum(-1)
    return Queries(codes, scale * (score_scale(head_dim) / head_dim), bias * score_scale(head_dim))


def _attend_to_run(codes: Tensor, scale: Tensor, run: KeyRun, head: int, top: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted sum of a run's values [S, D], its weights' sum [S], and the top score [S] both are relative to."""
    scores = torch.einsum("sd,ntd->snt", codes.float(), run.keys[head].float())
    scores *= (scale[:, None] * run.key_scale[head])[..., None]
    # The kernel rounds each tile's weights against the largest score so far.
    tops = torch.maximum(scores.amax(2).cummax(1).values, top[:, None])
    weights = torch.exp2(scores + (WEIGHT_BOOST - tops)[..., None])
    top = tops[:, -1]
    shrink = torch.exp2(tops - top[:, None])[..., None]
    mass = (weights * shrink).flatten(1)[:, : run.length].sum(1)
    order = operand_order(weights.shape[2], run.values.dtype)
    rounded = weights[..., order].to(run.values.dtype).float() * shrink
    centred = torch.einsum("snt,ndt->sd", rounded, run.values[head].float())
    return centred * run.value_scale[head] + mass[:, None] * run.value_mean[head], mass, top


def attend(queries: Queries, prefix: KeyRun | None, target: KeyRun, out: Tensor) -> None:
    """Softmax attention over the keys of both runs, into `out` [S, H, D]."""
    for head in range(out.shape[1]):
        for start in range(0, len(out), QUERY_PANEL):
            rows = slice(start, start + QUERY_PANEL)
            codes, scale, bias = (x[head, rows] for x in queries)
            total, mass, top = (torch.zeros_like(x) for x in (scale[:, None], scale, scale))
            if prefix is not None:
                total, mass, top = _attend_to_run(codes, scale, prefix, head, top)
            target_total, target_mass, new_top = _attend_to_run(codes, scale, target, head, top + bias)
            shrink = torch.exp2(top + bias - new_top)
            out[rows, head] = (total * shrink[:, None] + target_total) / (mass * shrink + target_mass)[:, None]
