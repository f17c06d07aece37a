"""INT8 q.k and FP8 or fp16 p.v, over a prefix and a target that stay where they are."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..gpu import Tuning
from . import runs
from .runs import KeyRun, Queries

WEIGHT_BOOST = tl.constexpr(runs.WEIGHT_BOOST)


@triton.jit
def _load_tile(
    source: tl.tensor, place: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DESCRIPTORS: tl.constexpr
) -> tl.tensor:
    """One [ROWS, COLUMNS] tile of an array of them."""
    if DESCRIPTORS:
        tile = source.load([place * ROWS, 0])
    else:
        within = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        tile = tl.load(source + place.to(tl.int64) * (ROWS * COLUMNS) + within)
    return tile


@triton.jit
def _attend_to_run(
    acc: tl.tensor,
    mass: tl.tensor,
    top: tl.tensor,
    q: tl.tensor,
    q_scale: tl.tensor,
    keys: tl.tensor,
    key_scale_ptr: tl.tensor,
    values: tl.tensor,
    length: tl.tensor,
    T: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> tuple:
    """Online softmax: `acc` [BM, D] and `mass` [BM] are sums weighted by 2^(score - top + WEIGHT_BOOST)."""
    BM: tl.constexpr = q.shape[0]
    D: tl.constexpr = q.shape[1]
    tiles = tl.cdiv(length, T)
    for tile in range(tiles):
        place = tl.program_id(1) * tiles + tile
        scale = q_scale * tl.load(key_scale_ptr + place)
        scores = tl.dot(q, _load_tile(keys, place, T, D, DESCRIPTORS).T, out_dtype=tl.int32)
        new_top = tl.maximum(top, tl.max(scores, 1).to(tl.float32) * scale)
        weights = tl.exp2(scores.to(tl.float32) * scale[:, None] - (new_top - WEIGHT_BOOST)[:, None])
        shrink = tl.exp2(top - new_top)
        mass, top = mass * shrink + tl.sum(weights, 1), new_top
        v = _load_tile(values, place, D, T, DESCRIPTORS)
        weights = weights.to(v.dtype)
        if v.dtype.primitive_bitwidth == 8:
            # To `operand_order`, which moves no data.
            weights = tl.reshape(tl.permute(tl.reshape(weights, (BM, T // 16, 2, 4, 2)), (0, 1, 3, 2, 4)), (BM, T))
            # Summed outside the tensor core, whose FP8 accumulator drifts over many tiles. A non-zero
            # max_num_imprecise_acc keeps Triton from folding the addition back in; Hopper's default is non-zero.
            acc = acc * shrink[:, None] + tl.dot(weights, v.T, max_num_imprecise_acc=None if DESCRIPTORS else T)
        else:
            acc = tl.dot(weights, v.T, acc * shrink[:, None])
    padding = tiles * T - length  # see KeyRun
    return acc, mass - padding * tl.exp2(-(tl.maximum(top, 0.0) - WEIGHT_BOOST)), top


@triton.jit(do_not_specialize=["rows", "prefix_length", "target_length"])
def attention_kernel(
    q_ptr: tl.tensor,
    q_scale_ptr: tl.tensor,
    prefix_bias_ptr: tl.tensor,
    prefix_keys: tl.tensor,
    prefix_key_scale_ptr: tl.tensor,
    prefix_values: tl.tensor,
    prefix_value_scale_ptr: tl.tensor,
    prefix_value_mean_ptr: tl.tensor,
    target_keys: tl.tensor,
    target_key_scale_ptr: tl.tensor,
    target_values: tl.tensor,
    target_value_scale_ptr: tl.tensor,
    target_value_mean_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    prefix_length: tl.tensor,
    target_length: tl.tensor,
    BM: tl.constexpr,
    T: tl.constexpr,
    D: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> None:
    head = tl.program_id(1).to(tl.int64)
    row, channel = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, D)
    at, of_head = head * rows + tl.minimum(row, rows - 1), head * D + channel
    q, q_scale = tl.load(q_ptr + at[:, None] * D + channel[None, :]), tl.load(q_scale_ptr + at)
    acc, mass, top = tl.zeros((BM, D), tl.float32), tl.zeros((BM,), tl.float32), tl.zeros((BM,), tl.float32)

    acc, mass, top = _attend_to_run(
        acc, mass, top, q, q_scale, prefix_keys, prefix_key_scale_ptr, prefix_values, prefix_length, T, DESCRIPTORS
    )
    # Restate the sums in terms of the target's means and scales.
    top += tl.load(prefix_bias_ptr + at)
    value_scale, value_mean = tl.load(target_value_scale_ptr + of_head), tl.load(target_value_mean_ptr + of_head)
    acc *= (tl.load(prefix_value_scale_ptr + of_head) / value_scale)[None, :]
    acc += mass[:, None] * ((tl.load(prefix_value_mean_ptr + of_head) - value_mean) / value_scale)[None, :]
    acc, mass, top = _attend_to_run(
        acc, mass, top, q, q_scale, target_keys, target_key_scale_ptr, target_values, target_length, T, DESCRIPTORS
    )

    out = acc * (1 / mass)[:, None] * value_scale[None, :] + value_mean[None, :]
    tl.store(out_ptr + row.to(tl.int64)[:, None] * out_stride + of_head[None, :], out, (row < rows)[:, None])


def _run_arguments(run: KeyRun, descriptors: bool) -> tuple[object, ...]:
    def tiles(x: Tensor) -> object:
        return TensorDescriptor.from_tensor(x.flatten(0, 2), list(x.shape[2:])) if descriptors else x

    return tiles(run.keys), run.key_scale, tiles(run.values), run.value_scale, run.value_mean


def attend(queries: Queries, prefix: KeyRun | None, target: KeyRun, out: Tensor, *, tuning: Tuning) -> None:
    (rows, heads, head_dim), tile = out.shape, tuning.attention
    if queries.codes.shape != (heads, rows, head_dim) or out.stride()[1:] != (head_dim, 1):
        raise ValueError(f"out must be [S, H, D] with dense rows: got {tuple(out.shape)}, strides {out.stride()}")
    for run in (prefix or target, target):
        if run.keys.shape[2] != tile.keys or run.values.dtype != tuning.value_dtype:
            raise ValueError("these keys were quantized for another generation of GPU")
    attention_kernel[(triton.cdiv(rows, tile.queries), heads)](
        *queries,
        *_run_arguments(prefix or target, tuning.descriptors),
        *_run_arguments(target, tuning.descriptors),
        out,
        out_stride=out.stride(0),
        rows=rows,
        prefix_length=prefix.length if prefix else 0,
        target_length=target.length,
        BM=tile.queries,
        T=tile.keys,
        D=head_dim,
        DESCRIPTORS=tuning.descriptors,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.max_registers,
    )
