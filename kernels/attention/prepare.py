"""Kernels that quantize q, k and v into attention's layout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gpu import Tuning
from ..hadamard import sylvester
from ..primitives import peak_of, to_int8
from . import runs
from .runs import KeyRun, Queries, score_scale

VALUE_PEAK = tl.constexpr(runs.VALUE_PEAK)
SMALLEST_VALUE_SCALE = tl.constexpr(runs.SMALLEST_VALUE_SCALE)
STATISTICS = tl.constexpr(4)  # per tile and channel: K's sum, and V's sum, minimum and maximum
TILES_AT_ONCE = tl.constexpr(32)
QUERY_TILE = 64


@triton.jit
def _head_and_tile(HEADS: tl.constexpr) -> tuple:
    """Heads vary fastest, so programs that run together read whole rows."""
    return (tl.program_id(0) % HEADS).to(tl.int64), (tl.program_id(0) // HEADS).to(tl.int64)


@triton.jit
def _load_rows(x_ptr: tl.tensor, stride: tl.tensor, rows: tl.tensor, length: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return tl.load(x_ptr + rows[:, None] * stride + tl.arange(0, D)[None, :], (rows < length)[:, None], 0.0)


@triton.jit
def _rotate(x: tl.tensor, matrix_ptr: tl.tensor, D: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, D)
    return tl.dot(x.to(tl.bfloat16), tl.load(matrix_ptr + channel[:, None] * D + channel[None, :]))


@triton.jit(do_not_specialize=["length"])
def tile_statistics_kernel(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    stride: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    T: tl.constexpr,
    D: tl.constexpr,
) -> None:
    head, tile = _head_and_tile(HEADS)
    rows = tile * T + tl.arange(0, T)
    k = _load_rows(k_ptr + head * D, stride, rows, length, D).to(tl.float32)
    v = _load_rows(v_ptr + head * D, stride, rows, length, D).to(tl.float32)
    real = (rows < length)[:, None]
    statistics_ptr += (head * tl.cdiv(length, T) + tile) * STATISTICS * D + tl.arange(0, D)
    tl.store(statistics_ptr, tl.sum(k, 0))
    tl.store(statistics_ptr + D, tl.sum(v, 0))
    tl.store(statistics_ptr + 2 * D, tl.min(tl.where(real, v, float("inf")), 0))
    tl.store(statistics_ptr + 3 * D, tl.max(tl.where(real, v, float("-inf")), 0))


@triton.jit(do_not_specialize=["length", "tiles"])
def run_statistics_kernel(
    statistics_ptr: tl.tensor,
    key_mean_ptr: tl.tensor,
    value_mean_ptr: tl.tensor,
    value_scale_ptr: tl.tensor,
    length: tl.tensor,
    tiles: tl.tensor,
    D: tl.constexpr,
) -> None:
    """Folds the tiles in a fixed order. Atomic adds would give other bits on each run."""
    head, channel = tl.program_id(0).to(tl.int64), tl.arange(0, D)
    key_sum, value_sum = tl.zeros((D,), tl.float32), tl.zeros((D,), tl.float32)
    low, high = tl.full((D,), float("inf"), tl.float32), tl.full((D,), float("-inf"), tl.float32)
    for first in range(0, tiles, TILES_AT_ONCE):
        tile = first + tl.arange(0, TILES_AT_ONCE)[:, None]
        at, real = statistics_ptr + (head * tiles + tile) * STATISTICS * D + channel[None, :], tile < tiles
        key_sum += tl.sum(tl.load(at, real, 0.0), 0)
        value_sum += tl.sum(tl.load(at + D, real, 0.0), 0)
        low = tl.minimum(low, tl.min(tl.load(at + 2 * D, real, float("inf")), 0))
        high = tl.maximum(high, tl.max(tl.load(at + 3 * D, real, float("-inf")), 0))
    value_mean = value_sum / length
    value_scale = tl.maximum(tl.maximum(high - value_mean, value_mean - low) / VALUE_PEAK, SMALLEST_VALUE_SCALE)
    tl.store(key_mean_ptr + head * D + channel, key_sum / length)
    tl.store(value_mean_ptr + head * D + channel, value_mean)
    tl.store(value_scale_ptr + head * D + channel, value_scale)


@triton.jit(do_not_specialize=["length"])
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
    stride: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    T: tl.constexpr,
    D: tl.constexpr,
) -> None:
    head, tile = _head_and_tile(HEADS)
    token, channel = tl.arange(0, T), tl.arange(0, D)
    place, of_head = head * tl.cdiv(length, T) + tile, head * D + channel[None, :]

    rows = tile * T + token
    k = _load_rows(k_ptr + head * D, stride, rows, length, D).to(tl.float32) - tl.load(key_mean_ptr + of_head)
    k = _rotate(tl.where((rows < length)[:, None], k, 0.0), matrix_ptr, D)
    peak = peak_of(k, None)
    tl.store(key_scale_ptr + place, peak / 127)
    tl.store(keys_ptr + place * T * D + (token[:, None] * D + channel[None, :]), to_int8(k, peak))

    if values_ptr.dtype.element_ty.primitive_bitwidth == 8:  # `operand_order`
        rows = tile * T + (token // 16 * 16 + token // 2 % 2 * 8 + token // 4 % 4 * 2 + token % 2)
    v = _load_rows(v_ptr + head * D, stride, rows, length, D).to(tl.float32) - tl.load(value_mean_ptr + of_head)
    v = tl.where((rows < length)[:, None], v * (1 / tl.load(value_scale_ptr + of_head)), 0.0)
    tl.store(values_ptr + place * T * D + (channel[None, :] * T + token[:, None]), v.to(values_ptr.dtype.element_ty))


@triton.jit(do_not_specialize=["length"])
def quantize_queries_kernel(
    q_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    prefix_mean_ptr: tl.tensor,
    target_mean_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    stride: tl.tensor,
    length: tl.tensor,
    SCORE_SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    T: tl.constexpr,
    D: tl.constexpr,
) -> None:
    head, tile = _head_and_tile(HEADS)
    rows, channel = tile * T + tl.arange(0, T), tl.arange(0, D)
    at, real = head * length + rows, rows < length
    q = _load_rows(q_ptr + head * D, stride, rows, length, D)
    shift = tl.load(prefix_mean_ptr + head * D + channel) - tl.load(target_mean_ptr + head * D + channel)
    tl.store(bias_ptr + at, tl.sum(q.to(tl.float32) * shift[None, :], 1) * SCORE_SCALE, real)
    rotated = _rotate(q, matrix_ptr, D)
    peak = peak_of(rotated, 1)
    tl.store(scale_ptr + at, peak / 127 * (SCORE_SCALE / D), real)
    tl.store(codes_ptr + at[:, None] * D + channel[None, :], to_int8(rotated, peak[:, None]), real[:, None])


def _token_stride(*tensors: Tensor) -> int:
    strides = [x.stride() for x in tensors]
    if len(set(strides)) > 1 or strides[0][1:] != (tensors[0].shape[2], 1):
        raise ValueError(f"q, k and v [S, H, D] need dense rows of one stride: got strides {strides}")
    return strides[0][0]


def quantize_keys(k: Tensor, v: Tensor, *, tuning: Tuning) -> KeyRun:
    (length, heads, head_dim), tile = k.shape, tuning.attention.keys
    tiles = triton.cdiv(length, tile)
    run = KeyRun(
        keys=k.new_empty(heads, tiles, tile, head_dim, dtype=torch.int8),
        key_scale=k.new_empty(heads, tiles, dtype=torch.float32),
        key_mean=k.new_empty(heads, head_dim, dtype=torch.float32),
        values=k.new_empty(heads, tiles, head_dim, tile, dtype=tuning.value_dtype),
        value_scale=k.new_empty(heads, head_dim, dtype=torch.float32),
        value_mean=k.new_empty(heads, head_dim, dtype=torch.float32),
        length=length,
    )
    statistics = k.new_empty(heads, tiles, STATISTICS.value, head_dim, dtype=torch.float32)
    layout = {"stride": _token_stride(k, v), "length": length, "HEADS": heads, "T": tile, "D": head_dim}
    grid, warps = (heads * tiles,), tile // 16
    tile_statistics_kernel[grid](k, v, statistics, **layout, num_warps=warps)
    run_statistics_kernel[(heads,)](statistics, run.key_mean, run.value_mean, run.value_scale, length, tiles, head_dim)
    quantize_keys_kernel[grid](k, v, sylvester(head_dim, k.device), *run[:-1], **layout, num_warps=warps)
    return run


def quantize_queries(q: Tensor, prefix: KeyRun | None, target: KeyRun) -> Queries:
    length, heads, head_dim = q.shape
    queries = Queries(
        codes=q.new_empty(heads, length, head_dim, dtype=torch.int8),
        scale=q.new_empty(heads, length, dtype=torch.float32),
        prefix_bias=q.new_empty(heads, length, dtype=torch.float32),
    )
    quantize_queries_kernel[(heads * triton.cdiv(length, QUERY_TILE),)](
        q,
        sylvester(head_dim, q.device),
        (prefix or target).key_mean,
        target.key_mean,
        *queries,
        stride=_token_stride(q),
        length=length,
        SCORE_SCALE=score_scale(head_dim),
        HEADS=heads,
        T=QUERY_TILE,
        D=head_dim,
    )
    return queries
