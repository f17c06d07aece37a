"""INT8 q.k and FP8 or fp16 p.v, over a prefix and a target that stay where they are."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..gpu import Tuning
from . import runs
from .addressing import keys_that_count, row_pointers, strides_of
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
    count: tl.tensor,
    T: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> tuple:
    """Online softmax: `acc` [BM, D] and `mass` [BM] are sums weighted by 2^(score - top + WEIGHT_BOOST)."""
    BM: tl.constexpr = q.shape[0]
    D: tl.constexpr = q.shape[1]
    first, tiles = tl.program_id(1) * tl.cdiv(length, T), tl.cdiv(count, T)
    for tile in range(tiles):
        place = first + tile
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
    padding = tiles * T - count  # see KeyRun
    return acc, mass - padding * tl.exp2(-(tl.maximum(top, 0.0) - WEIGHT_BOOST)), top


@triton.jit(do_not_specialize=["row_heads", "rows", "prefix_length", "target_length"])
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
    out_strides: tl.tuple,
    counts_ptr: tl.tensor,
    row_heads: tl.tensor,
    rows: tl.tensor,
    prefix_length: tl.tensor,
    target_length: tl.tensor,
    BM: tl.constexpr,
    T: tl.constexpr,
    D: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    count = keys_that_count(counts_ptr, head, row_heads, target_length)
    row, channel = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, D)
    at, of_head = head.to(tl.int64) * rows + tl.minimum(row, rows - 1), head * D + channel
    q, q_scale = tl.load(q_ptr + at[:, None] * D + channel[None, :]), tl.load(q_scale_ptr + at)
    acc, mass, top = tl.zeros((BM, D), tl.float32), tl.zeros((BM,), tl.float32), tl.zeros((BM,), tl.float32)

    acc, mass, top = _attend_to_run(
        acc,
        mass,
        top,
        q,
        q_scale,
        prefix_keys,
        prefix_key_scale_ptr,
        prefix_values,
        prefix_length,
        prefix_length,
        T,
        DESCRIPTORS,
    )
    # Restate the sums in terms of the target's means and scales.
    top += tl.load(prefix_bias_ptr + at)
    value_scale, value_mean = tl.load(target_value_scale_ptr + of_head), tl.load(target_value_mean_ptr + of_head)
    acc *= (tl.load(prefix_value_scale_ptr + of_head) / value_scale)[None, :]
    acc += mass[:, None] * ((tl.load(prefix_value_mean_ptr + of_head) - value_mean) / value_scale)[None, :]
    acc, mass, top = _attend_to_run(
        acc,
        mass,
        top,
        q,
        q_scale,
        target_keys,
        target_key_scale_ptr,
        target_values,
        target_length,
        count,
        T,
        DESCRIPTORS,
    )

    if counts_ptr is not None:
        mass = tl.where(count + prefix_length > 0, mass, 1.0)
    # Loaded again, and volatile so that it is: kept through the loop, they would take 64 registers.
    value_scale = tl.load(target_value_scale_ptr + of_head, volatile=True)
    value_mean = tl.load(target_value_mean_ptr + of_head, volatile=True)
    out = acc * (1 / mass)[:, None] * value_scale[None, :] + value_mean[None, :]
    tl.store(row_pointers(out_ptr, out_strides, head, row_heads, row, D), out, (row < rows)[:, None])


def _run_arguments(run: KeyRun, descriptors: bool) -> tuple[object, ...]:
    def tiles(x: Tensor) -> object:
        return TensorDescriptor.from_tensor(x.flatten(0, 2), list(x.shape[2:])) if descriptors else x

    return tiles(run.keys), run.key_scale, tiles(run.values), run.value_scale, run.value_mean


def attend(queries: Queries, prefix: KeyRun | None, target: KeyRun, out: Tensor, *, tuning: Tuning) -> None:
    (heads, rows, head_dim), tile = queries.codes.shape, tuning.attention
    if (len(out), out.shape[1:-1].numel(), out.shape[-1]) != (rows, heads, head_dim):
        raise ValueError(f"out must be {rows} rows of {heads} heads of {head_dim}, but is {tuple(out.shape)}")
    for run in (prefix or target, target):
        if run.keys.shape[2] != tile.keys or run.values.dtype != tuning.value_dtype:
            raise ValueError("these keys were quantized for another generation of GPU")
    attention_kernel[(triton.cdiv(rows, tile.queries), heads)](
        *queries,
        *_run_arguments(prefix or target, tuning.descriptors),
        *_run_arguments(target, tuning.descriptors),
        out,
        out_strides=strides_of(out),
        counts_ptr=target.counts,
        row_heads=out.shape[-2],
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
