import torch
import torch.nn.functional as F
from torch import Tensor

from ..gpu import Tuning
from ..hadamard import sylvester
from ..rounding import round_to_int8
from .runs import (
    NEGLIGIBLE_MEAN,
    SMALLEST_VALUE_SCALE,
    VALUE_PEAK,
    WEIGHT_BOOST,
    KeyRun,
    Queries,
    operand_order,
    score_scale,
)
from .workspace import allocate, key_regions, query_regions

QUERY_PANEL = 512  # queries scored at a time, which keeps memory linear in the length


def _rotate(x: Tensor) -> Tensor:
    return x.bfloat16().float() @ sylvester(x.shape[-1], x.device).float()


def _heads_of(x: Tensor) -> list[Tensor]:
    """Views [S, D]. Taken one at a time, a head gives the same bits in any group."""
    return [head for row in (x.unbind(1) if x.ndim == 4 else [x]) for head in row.unbind(1)]


def quantize_keys(k: Tensor, v: Tensor, mask: Tensor | None = None, *, tuning: Tuning) -> KeyRun:
    """k and v [S, H, D] or [S, B, H, D]. `mask` [B, S] is true where a key counts; only a target may have one."""
    tensors = allocate(key_regions(k.shape[1:-1].numel(), len(k), k.shape[-1], tuning), k.device)
    run = KeyRun.of(tensors, len(k), None if mask is None else mask.sum(1, dtype=torch.int32))
    tiles, tile = run.keys.shape[1:3]

    def centred_tiles(x: Tensor, head: int, negligible: float = 0.0) -> tuple[Tensor, Tensor]:
        x = (x if mask is None else x[mask[head // k.shape[-2]]]).float().contiguous()
        mean = x.sum(0) / max(len(x), 1)
        if negligible and len(x):
            mean[mean.abs() < (x.amax(0) - x.amin(0)) * negligible] = 0
        return F.pad(x - mean, (0, 0, 0, tiles * tile - len(x))).view(tiles, tile, -1), mean

    for head, (head_k, head_v) in enumerate(zip(_heads_of(k), _heads_of(v), strict=True)):
        keys, run.key_mean[head] = centred_tiles(head_k, head)
        values, run.value_mean[head] = centred_tiles(head_v, head, NEGLIGIBLE_MEAN)
        run.keys[head], run.key_scale[head] = round_to_int8(_rotate(keys), (1, 2))
        run.value_scale[head] = (values.abs().amax((0, 1)) / VALUE_PEAK).clamp_min(SMALLEST_VALUE_SCALE)
        run.values[head] = (values * (1 / run.value_scale[head]))[:, operand_order(tile, tuning.value_dtype)].mT
    return run


def quantize_queries(q: Tensor, prefix: KeyRun | None, target: KeyRun, scale: float | None = None) -> Queries:
    """q [S, H, D] or [S, B, H, D], to meet these two runs. `scale` multiplies the scores: by default 1 / sqrt(D)."""
    head_dim, shifts = q.shape[-1], (prefix or target).key_mean - target.key_mean
    queries = Queries._make(allocate(query_regions(len(shifts), len(q), head_dim), q.device))
    for head, head_q in enumerate(_heads_of(q)):
        rows = head_q.float().contiguous()
        queries.codes[head], steps = round_to_int8(_rotate(rows))
        queries.scale[head] = steps * (score_scale(head_dim, scale) / head_dim)
        queries.prefix_bias[head] = (rows * shifts[head]).sum(-1) * score_scale(head_dim, scale)
    return queries


def _attend_to_run(codes: Tensor, scale: Tensor, run: KeyRun, head: int, top: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted sum of a run's values [S, D], its weights' sum [S], and the top score [S] both are relative to."""
    count = run.length if run.counts is None else int(run.counts[head * len(run.counts) // len(run.keys)])
    tiles = slice(max(1, -(-count // run.keys.shape[2])))
    scores = torch.einsum("sd,ntd->snt", codes.float(), run.keys[head, tiles].float())
    scores *= (scale[:, None] * run.key_scale[head, tiles])[..., None]
    # The kernel rounds each tile's weights against the largest score so far.
    tops = torch.maximum(scores.amax(2).cummax(1).values, top[:, None])
    weights = torch.exp2(scores + (WEIGHT_BOOST - tops)[..., None])
    top = tops[:, -1]
    shrink = torch.exp2(tops - top[:, None])[..., None]
    mass = (weights * shrink).flatten(1)[:, : max(count, 1)].sum(1)  # with no key, one of padding gives zeros
    order = operand_order(weights.shape[2], run.values.dtype)
    rounded = weights[..., order].to(run.values.dtype).float() * shrink
    centred = torch.einsum("snt,ndt->sd", rounded, run.values[head, tiles].float())
    return centred * run.value_scale[head] + mass[:, None] * run.value_mean[head], mass, top


def attend(queries: Queries, prefix: KeyRun | None, target: KeyRun, out: Tensor) -> None:
    """Softmax attention over the keys of both runs, into `out` [S, H, D] or [S, B, H, D]."""
    for head, head_out in enumerate(_heads_of(out)):
        for start in range(0, len(out), QUERY_PANEL):
            rows = slice(start, start + QUERY_PANEL)
            codes, scale, bias = (x[head, rows] for x in queries)
            total, mass, top = (torch.zeros_like(x) for x in (scale[:, None], scale, scale))
            if prefix is not None:
                total, mass, top = _attend_to_run(codes, scale, prefix, head, top)
            target_total, target_mass, new_top = _attend_to_run(codes, scale, target, head, top + bias)
            shrink = torch.exp2(top + bias - new_top)
            head_out[rows] = (total * shrink[:, None] + target_total) / (mass * shrink + target_mass)[:, None]
