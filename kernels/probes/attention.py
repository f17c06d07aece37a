"""Questions for attention, with the kernels that quantize its inputs."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..rope import NormRope
from .answers import Answer, Check, Operations, Probe
from .rope import known_norm_rope, placed_on, turned

QUERIES, HEADS, MASKED, FULL_HEADS, FULL_PREFIX = 130, 2, 56, 8, 300
CHANNEL = 5  # the one in which queries and keys meet
Q_FILLER, K_FILLER = 21, 42  # channels whose norm weight is 1


def _segment(
    length: int, weights: tuple[int, int], values: tuple[float, float], scales: Tensor
) -> tuple[Tensor, Tensor]:
    """Keys and values [length, H, D] of two kinds in equal numbers: two of the first, two of the second, and so on."""
    kind, keys = torch.arange(length) // 2 % 2, torch.zeros(length, *scales.shape)
    keys[..., CHANNEL] = torch.tensor(weights).log2()[kind, None]
    return keys, torch.tensor(values)[kind, None, None] * scales


def _before_norm_rope(x: Tensor, filler: int) -> tuple[Tensor, NormRope]:
    """What the norm and RoPE turn into x, but for one channel, which brings the RMS to 1 and meets only zeros."""
    norm_rope = known_norm_rope(len(x), x.shape[2])
    x = turned(x, norm_rope, -1) / norm_rope.weight
    x[..., filler] = (x.shape[2] - x.square().sum(2)).sqrt()
    return x * 4, norm_rope


def _answers(ops: Operations, device: torch.device, check: Check) -> list[Answer]:
    def placed(*tensors: Tensor) -> list[Tensor]:
        return [x.to(device, check.dtype) for x in tensors]

    def answer(
        question: str,
        expected: float,
        scales: Tensor,
        has_prefix: bool,
        cause: str | None,
        unasked: float | None = None,
    ) -> Answer:
        """With `unasked`, every third query is zero, and should get that."""
        q = torch.zeros(QUERIES, *scales.shape)
        q[..., CHANNEL] = math.log(2) * math.sqrt(check.width)  # so that a key's weight is 2 to its channel
        asks = ((torch.arange(QUERIES)[:, None] + torch.arange(HEADS)) % 3 > 0)[..., None] | (unasked is None)
        (k, v), mask = _segment(200, (1, 4), (0, 5), scales), None
        if check.masked:
            k, v = (F.pad(x, (0, 0, 0, 0, MASKED, 0), value=9) for x in (k, v))
            mask = torch.arange(len(k), device=device)[None] >= MASKED
        prefix = ops.quantize_keys(*placed(*_segment(100, (2, 8), (0, 12.5), scales))) if has_prefix else None
        q = q * asks
        ropes: list[NormRope | None] = [None, None]
        if check.rope:
            (q, q_rope), (k, k_rope) = _before_norm_rope(q, Q_FILLER), _before_norm_rope(k, K_FILLER)
            ropes = [placed_on(device, check.dtype, rope) for rope in (q_rope, k_rope)]
        target, (q, out) = ops.quantize_keys(*placed(k, v), ropes[1], mask), placed(q, q + torch.nan)
        ops.attend(q, prefix, target, out, ropes[0])
        return Answer(question, out.cpu().float(), torch.where(asks, expected, unasked or 0.0) * scales, {}, cause)

    ones, question = torch.ones(HEADS, check.width), "values of 0 and 5, weighted 1 to 4"
    varied = 2.0 ** (torch.arange(ones.numel()) % 3).view_as(ones)
    found = [
        answer(question, 4, ones, False, None),
        answer(f"{question}, in scaled channels", 4, varied, False, "it reads a wrong scale layout"),
        answer(f"{question} or equally", 4, ones, False, "it takes one query for another", unasked=2.5),
    ]
    if not check.masked:
        # The prefix's weights add up to the target's 500, and its values average 10.
        found.append(answer(f"{question}, after cached keys", 7, ones, True, "it joins cached and new keys wrongly"))
    return found


def _under_load(check: Check, rows: int, generator: torch.Generator) -> Callable:
    device = generator.device
    q, k, v = torch.randn(3, rows, FULL_HEADS, check.width, generator=generator, device=device, dtype=check.dtype)
    mask = torch.arange(rows, device=device)[None] % 7 > 0 if check.masked else None
    known = known_norm_rope(rows, check.width)
    norm_rope = placed_on(device, check.dtype, known._replace(weight=known.weight / 2)) if check.rope else None

    def attention(ops: Operations) -> Tensor:
        prefix = None if check.masked else ops.quantize_keys(v[:FULL_PREFIX], k[:FULL_PREFIX])
        ops.attend(q, prefix, ops.quantize_keys(k, v, norm_rope, mask), out := torch.zeros_like(q), norm_rope)
        return out

    return attention


PROBE: Probe = Probe(_answers, under_load=_under_load)
