"""8-bit attention alone, quantizing included, beside cuDNN and comfy-kitchen."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import comfy_kitchen as ck
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..engine.doctor.clock import race_ms, repeat
from ..engine.doctor.tables import Row
from ..kernels import attention_workspace, quantized_attention
from ..kernels.gpu import generation_of
from ..tests.support.measures import relative_error, vram_cap
from ..tests.support.random_weights import with_sink
from .measure import with_peak

HEADS, HEAD_DIM = 32, 128
CLIP = 178_560  # tokens of a 3K clip
SHORT, LONG = 4096, 32_768
ROWS = 128  # checked at each end of the first and of the last head
INT8_FIELD: dict[str, Callable[..., Tensor]] = {"kitchen_ms": ck.int8_attention, "quickdit_ms": quantized_attention}


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v)


def _inputs(
    device: torch.device, tokens: int, batch: int = 1, queries: int = 0, head_dim: int = HEAD_DIM
) -> list[Tensor]:
    """Views of [B, S, H, D], as models have them."""
    generator = torch.Generator(device).manual_seed(0)
    shapes = [(batch, length, HEADS, head_dim) for length in (queries or tokens, tokens, tokens)]
    return [
        torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16).transpose(1, 2) for shape in shapes
    ]


def _error(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> float:
    """Against fp32: the worse of the first batch row's first head and the last row's last head."""
    errors, rows = [], [*range(ROWS), *range(-ROWS, 0)]
    for end in (0, -1):
        scores = q[end, end, rows].float() @ k[end, end].float().T * q.shape[3] ** -0.5
        errors.append(relative_error(out[end, end, rows], scores.softmax(1) @ v[end, end].float()))
    return torch.tensor(errors).max().item()  # which keeps a NaN


def _ms_a_call(
    field: dict[str, Callable[..., Tensor]], tensors: list[Tensor], seconds: float = 0.5
) -> dict[str, float]:
    calls = max(1, 65_536 // tensors[0].shape[2])  # in a row, as in a model, so that launching overlaps running
    works = {name: partial(repeat, partial(attend, *tensors), calls) for name, attend in field.items()}
    return {name: total / calls for name, total in race_ms(works, seconds).items()}


def speed(device: torch.device) -> list[Row]:
    rows = []
    for tokens, head_dim in [(SHORT, 128), (8192, 128), (16_384, 128), (CLIP, 128), (8192, 64), (16_384, 64)]:
        ms = _ms_a_call({"cudnn_ms": cudnn_attention, **INT8_FIELD}, _inputs(device, tokens, head_dim=head_dim))
        rows.append({"tokens": tokens, "head_dim": head_dim, **ms, "speedup": ms["cudnn_ms"] / ms["quickdit_ms"]})
    return rows


def beside_kitchen(device: torch.device) -> list[Row]:
    times = {tokens: _ms_a_call(INT8_FIELD, _inputs(device, tokens)) for tokens in (SHORT, LONG)}
    return [{"tokens": n, **ms, "speedup": ms["kitchen_ms"] / ms["quickdit_ms"]} for n, ms in times.items()]


def on_short_calls(device: torch.device, in_float: Callable[..., Tensor]) -> list[Row]:
    """What a GPU's `min_tokens` is set from. The last two are a video's attention to its prompt."""
    rows: list[Row] = []
    for queries, keys in [
        (1024, 1024),
        (2048, 2048),
        (3072, 3072),
        (SHORT, SHORT),
        (6144, 6144),
        (16_384, 512),
        (16_384, 1024),
    ]:
        field = {"float_ms": in_float, "quickdit_ms": quantized_attention}
        ms = _ms_a_call(field, _inputs(device, keys, queries=queries), seconds=0.1)
        rows.append({"queries": queries, "keys": keys, **ms, "speedup": ms["float_ms"] / ms["quickdit_ms"]})
    return rows


def errors(device: torch.device) -> list[Row]:
    def error(q: Tensor, k: Tensor, v: Tensor) -> float:
        return _error(quantized_attention(q, k, v), q, k, v)

    rows = []
    for keys in (SHORT, LONG, CLIP):
        q, k, v = _inputs(device, keys, queries=SHORT)
        row: Row = {"keys": keys, "gaussian": error(q, k, v), "values_of_mean_1": error(q, k, v + 1)}
        for lead in (13, 14, 15):
            row[f"sink_of_{lead}"] = error(*with_sink(q, k, v, lead))
        k[..., :4] += 40
        k[..., 4:8] *= 8
        q[..., 4:8] /= 4
        v[..., :4] *= 50
        rows.append(row | {"outliers": error(q, k, v)})
    return rows


def memory(device: torch.device) -> list[Row]:
    """`measured` is the peak beyond inputs and output. `bits` is a checksum of the whole output."""
    cases = [
        (1, 0, CLIP // 8, None),
        (1, 0, CLIP // 4, None),
        (1, 0, CLIP // 2, None),
        (1, 0, CLIP, 20.0),
        (1, 0, CLIP, 6.0),
    ]
    return [_memory_of(device, *case) for case in [*cases, (3, 0, CLIP, None), (6, 1024, CLIP, None)]]


def _memory_of(device: torch.device, batch: int, queries: int, tokens: int, cap: float | None) -> Row:
    with vram_cap(cap) if cap else nullcontext():
        tensors = _inputs(device, tokens, batch, queries)
        out, peak = with_peak(partial(quantized_attention, *tensors))
    planned = attention_workspace(batch, HEADS, queries or tokens, tokens, HEAD_DIM, generation=generation_of(device))
    return {
        "batch": batch,
        "queries": queries or tokens,
        "keys": tokens,
        "cap_gib": cap or "none",
        "planned_in_one_group": planned.nbytes,
        "measured": peak - out.nbytes,
        "error": _error(out, *tensors),
        "bits": hex(sum(int(head.view(torch.int16).sum()) for head in out.unbind(1))),
    }
