"""Kernels that quantize q, k and v into attention's layout."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gpu import Tuning
from ..hadamard import sylvester
from ..primitives import peak_of, to_int8
from . import runs
from .addressing import keys_that_count, row_pointers, strides_of
from .runs import KeyRun, Queries, score_scale
from .workspace import allocate, key_regions, query_regions

VALUE_PEAK = tl.constexpr(runs.VALUE_PEAK)
SMALLEST_VALUE_SCALE = tl.constexpr(runs.SMALLEST_VALUE_SCALE)
NEGLIGIBLE_MEAN = tl.constexpr(runs.NEGLIGIBLE_MEAN)
STATISTICS = tl.constexpr(4)  # per tile and channel: K's sum, and V's sum, minimum and maximum
TILES_AT_ONCE = tl.constexpr(32)
QUERY_TILE = 64
SIZES = ["length", "heads", "row_heads"]  # so that a new size compiles nothing


@triton.jit
def _head_and_tile(heads: tl.tensor) -> tuple:
    """Heads vary fastest, so programs that run together read whole rows."""
    return tl.program_id(0) % heads, tl.program_id(0) // heads


@triton.jit
def _tokens_at(order_ptr: tl.tensor, batch: tl.tensor, length: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """With a mask, the keys that count are read first and the others not at all."""
    if order_ptr is not None:
        rows = tl.load(order_ptr + batch.to(tl.int64) * length + rows, rows < length, 0)
    return rows


@triton.jit
def _rotate(x: tl.tensor, matrix_ptr: tl.tensor, D: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, D)
    return tl.dot(x.to(tl.bfloat16), tl.load(matrix_ptr + channel[:, None] * D + channel[None, :]))


@triton.jit(do_not_specialize=SIZES)
def tile_statistics_kernel(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    order_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    row_heads: tl.tensor,
    T: tl.constexpr,
    D: tl.constexpr,
) -> None:
    head, tile = _head_and_tile(heads)
    rows = tile * T + tl.arange(0, T)
    real = (rows < keys_that_count(counts_ptr, head, row_heads, length))[:, None]
    tokens = _tokens_at(order_ptr, head // row_heads, length, rows)
    k = tl.load(row_pointers(k_ptr, k_strides, head, row_heads, tokens, D), real, 0.0).to(tl.float32)
    v = tl.load(row_pointers(v_ptr, v_strides, head, row_heads, tokens, D), real, 0.0).to(tl.float32)
    statistics_ptr += (head.to(tl.int64) * tl.cdiv(length, T) + tile) * STATISTICS * D + tl.arange(0, D)
    tl.store(statistics_ptr, tl.sum(k, 0))
    tl.store(statistics_ptr + D, tl.sum(v, 0))
    tl.store(statistics_ptr + 2 * D, tl.min(tl.where(real, v, float("inf")), 0))
    tl.store(statistics_ptr + 3 * D, tl.max(tl.where(real, v, float("-inf")), 0))


@triton.jit(do_not_specialize=["length", "row_heads"])
def run_statistics_kernel(
    statistics_ptr: tl.tensor,
    key_mean_ptr: tl.tensor,
    value_mean_ptr: tl.tensor,
    value_scale_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    length: tl.tensor,
    row_heads: tl.tensor,
    T: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """Folds the tiles in a fixed order. Atomic adds would give other bits on each run."""
    head, channel = tl.program_id(0), tl.arange(0, D)
    count = keys_that_count(counts_ptr, head, row_heads, length)
    statistics_ptr += head.to(tl.int64) * tl.cdiv(length, T) * STATISTICS * D
    key_sum, value_sum = tl.zeros((D,), tl.float32), tl.zeros((D,), tl.float32)
    low, high = tl.full((D,), float("inf"), tl.float32), tl.full((D,), float("-inf"), tl.float32)
    for first in range(0, tl.cdiv(count, T), TILES_AT_ONCE):
        tile = first + tl.arange(0, TILES_AT_ONCE)[:, None]
        at, real = statistics_ptr + tile.to(tl.int64) * STATISTICS * D + channel[None, :], tile * T < count
        key_sum += tl.sum(tl.load(at, real, 0.0), 0)
        value_sum += tl.sum(tl.load(at + D, real, 0.0), 0)
        low = tl.minimum(low, tl.min(tl.load(at + 2 * D, real, float("inf")), 0))
        high = tl.maximum(high, tl.max(tl.load(at + 3 * D, real, float("-inf")), 0))
    value_mean = value_sum / tl.maximum(count, 1)
    value_mean = tl.where(tl.abs(value_mean) < (high - low) * NEGLIGIBLE_MEAN, 0.0, value_mean)
    value_scale = tl.maximum(tl.maximum(high - value_mean, value_mean - low) / VALUE_PEAK, SMALLEST_VALUE_SCALE)
    tl.store(key_mean_ptr + head * D + channel, key_sum / tl.maximum(count, 1))
    tl.store(value_mean_ptr + head * D + channel, value_mean)
    tl.store(value_scale_ptr + head * D + channel, value_scale)


@triton.jit(do_not_specialize=SIZES)
def quantize_keys_kernel(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    key_scale_ptr: tl.tensor,
    key_mean_ptr: tl.tensor,
    values_ptr: tl.tensor,
    value_scale_ptr: tl.tensor,
    value_mean_ptr: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    order_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    row_heads: tl.tensor,
    T: tl.constexpr,
    D: tl.constexpr,
) -> None:
    head, tile = _head_and_tile(heads)
    token, channel, count = tl.arange(0, T), tl.arange(0, D), keys_that_count(counts_ptr, head, row_heads, length)
    place, of_head = head.to(tl.int64) * tl.cdiv(length, T) + tile, head * D + channel[None, :]

    rows = tile * T + token
    real, tokens = (rows < count)[:, None], _tokens_at(order_ptr, head // row_heads, length, rows)
    k = tl.load(row_pointers(k_ptr, k_strides, head, row_heads, tokens, D), real, 0.0).to(tl.float32)
    k = _rotate(tl.where(real, k - tl.load(key_mean_ptr + of_head), 0.0), matrix_ptr, D)
    peak = peak_of(k, None)
    tl.store(key_scale_ptr + place, peak / 127)
    tl.store(keys_ptr + place * T * D + (token[:, None] * D + channel[None, :]), to_int8(k, peak))

    if values_ptr.dtype.element_ty.primitive_bitwidth == 8:  # `operand_order`
        rows = tile * T + (token // 16 * 16 + token // 2 % 2 * 8 + token // 4 % 4 * 2 + token % 2)
        real, tokens = (rows < count)[:, None], _tokens_at(order_ptr, head // row_heads, length, rows)
    v = tl.load(row_pointers(v_ptr, v_strides, head, row_heads, tokens, D), real, 0.0).to(tl.float32)
    v = tl.where(real, (v - tl.load(value_mean_ptr + of_head)) * (1 / tl.load(value_scale_ptr + of_head)), 0.0)
    tl.store(values_ptr + place * T * D + (channel[None, :] * T + token[:, None]), v.to(values_ptr.dtype.element_ty))


@triton.jit(do_not_specialize=SIZES)
def quantize_queries_kernel(
    q_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    prefix_mean_ptr: tl.tensor,
    target_mean_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    strides: tl.tuple,
    score_scale: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    row_heads: tl.tensor,
    T: tl.constexpr,
    D: tl.constexpr,
) -> None:
    head, tile = _head_and_tile(heads)
    rows, channel = tile * T + tl.arange(0, T), tl.arange(0, D)
    at, real = head.to(tl.int64) * length + rows, rows < length
    q = tl.load(row_pointers(q_ptr, strides, head, row_heads, rows, D), real[:, None], 0.0)
    shift = tl.load(prefix_mean_ptr + head * D + channel) - tl.load(target_mean_ptr + head * D + channel)
    tl.store(bias_ptr + at, tl.sum(q.to(tl.float32) * shift[None, :], 1) * score_scale, real)
    rotated = _rotate(q, matrix_ptr, D)
    peak = peak_of(rotated, 1)
    tl.store(scale_ptr + at, peak / 127 * (score_scale / D), real)
    tl.store(codes_ptr + at[:, None] * D + channel[None, :], to_int8(rotated, peak[:, None]), real[:, None])


def quantize_keys(k: Tensor, v: Tensor, mask: Tensor | None = None, *, tuning: Tuning) -> KeyRun:
    length, heads, head_dim, tile = len(k), math.prod(k.shape[1:-1]), k.shape[-1], tuning.attention.keys
    order = None if mask is None else (~mask).contiguous().view(torch.uint8).argsort(dim=1, stable=True)
    counts = None if mask is None else mask.sum(1, dtype=torch.int32)
    tensors = allocate(key_regions(heads, length, head_dim, tuning), k.device)
    run = KeyRun.of(tensors, length, counts)
    statistics = run.keys.view(torch.float32)  # spent before the keys are written
    sizes = {"counts_ptr": counts, "length": length, "row_heads": k.shape[-2], "T": tile, "D": head_dim}
    layout = {"k_strides": strides_of(k), "v_strides": strides_of(v), "order_ptr": order, "heads": heads, **sizes}
    grid = (heads * triton.cdiv(length, tile),)
    tile_statistics_kernel[grid](k, v, statistics, **layout, num_warps=4)  # H100, 1024²: 50 µs, and 63 with 8
    run_statistics_kernel[(heads,)](statistics, run.key_mean, run.value_mean, run.value_scale, **sizes)
    quantize_keys_kernel[grid](k, v, sylvester(head_dim, k.device), *tensors, **layout, num_warps=8)
    return run


def quantize_queries(q: Tensor, prefix: KeyRun | None, target: KeyRun, scale: float | None = None) -> Queries:
    length, heads, head_dim = len(q), math.prod(q.shape[1:-1]), q.shape[-1]
    queries = Queries._make(allocate(query_regions(heads, length, head_dim), q.device))
    quantize_queries_kernel[(heads * triton.cdiv(length, QUERY_TILE),)](
        q,
        sylvester(head_dim, q.device),
        (prefix or target).key_mean,
        target.key_mean,
        *queries,
        strides=strides_of(q),
        score_scale=score_scale(head_dim, scale),
        length=length,
        heads=heads,
        row_heads=q.shape[-2],
        T=QUERY_TILE,
        D=head_dim,
    )
    return queries
