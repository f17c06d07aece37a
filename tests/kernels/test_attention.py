import random

import pytest
import torch
import torch.nn.functional as F

from quickdit.bench.workloads import relative_error
from quickdit.kernels.operations import fused, twins
from quickdit.tests.support.devices import assert_same_codes, every_dtype, every_tuning, needs_gpu, randn

both = pytest.mark.parametrize("operations", [fused, twins])
# (queries, prefix, target): around the tiles' edges, then seeded ones
LENGTHS = [(1, 0, 1), (1, 1, 1), (64, 128, 256), (65, 127, 129), (15, 0, 15), (3, 4200, 5)]
LENGTHS += [tuple(random.Random(seed).sample(range(1, 300), 3)) for seed in range(3)]


def heads(length, dtype=torch.bfloat16):
    """q, k and v as the block has them: views of one buffer."""
    return randn(length, 3, 2, 128, dtype=dtype).unbind(1)


def attend(ops, q, k, v, split):
    prefix = ops.quantize_keys(k[:split], v[:split]) if split else None
    target, out = (
        ops.quantize_keys(k[split:], v[split:]),
        torch.full(q.shape, torch.nan, dtype=q.dtype, device=q.device),
    )
    ops.attend(ops.quantize_queries(q, prefix, target), prefix, target, out)
    return out


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(*(x.transpose(0, 1).double() for x in (q, k, v))).transpose(0, 1)


@every_tuning
@every_dtype
def test_preparing_kernels_equal_their_twins(tuning, dtype):
    other = twins(tuning).quantize_keys(*heads(9)[1:])
    for length in (1, 63, 128, 301, 4200):
        q, k, v = heads(length, dtype)
        k += 3
        v[:, 0] -= 9
        run, expected = fused(tuning).quantize_keys(k, v), twins(tuning).quantize_keys(k, v)
        assert run.length == length
        assert_same_codes(run.keys, expected.keys)
        for name in ("key_mean", "key_scale", "value_mean", "value_scale"):
            torch.testing.assert_close(getattr(run, name), getattr(expected, name), rtol=1e-3, atol=0)
        assert (run.values.float() - expected.values.float()).norm() <= 0.005 * expected.values.float().norm()

        queries, expected = (ops(tuning).quantize_queries(q, other, run) for ops in (fused, twins))
        assert_same_codes(queries.codes, expected.codes)
        torch.testing.assert_close(queries[1:], expected[1:], rtol=1e-4, atol=1e-5)


@every_tuning
@every_dtype
def test_attention_kernel_equals_twin_and_writes_nothing_else(tuning, dtype):
    twin = twins(tuning)
    for rows, prefix_length, target_length in LENGTHS:
        prefix = twin.quantize_keys(*(x + 0.2 for x in heads(prefix_length)[1:])) if prefix_length else None
        target = twin.quantize_keys(*heads(target_length)[1:])
        queries = twin.quantize_queries(heads(rows)[0] * 2, prefix, target)
        out, expected = torch.zeros(2, rows + 1, 2, 128, dtype=dtype, device=queries.scale.device)
        fused(tuning).attend(queries, prefix, target, out[:-1])
        twin.attend(queries, prefix, target, expected[:-1])
        assert relative_error(out, expected) < 0.003, (rows, prefix_length, target_length)
        assert not out[-1].any()


@both
@every_tuning
@pytest.mark.parametrize("split", [0, 7, 300])
def test_close_to_sdpa_on_gaussian_inputs(operations, tuning, split):
    q, k, v = heads(450)
    # FP8 keeps three bits: 0.027 for the weights, and as much for the values. INT8 q and k add 0.012.
    assert relative_error(attend(operations(tuning), q[:70], k, v, split), sdpa(q[:70], k, v)) < 0.042


@both
@every_tuning
def test_close_to_sdpa_with_outliers_and_runs_of_different_statistics(operations, tuning):
    q, k, v = heads(450)
    k[..., :4] += 40
    k[..., 4:8] *= 8
    q[..., 4:8] /= 4
    v[..., :4] *= 50
    k[:200, :, 9] += 5
    v[:200, :, 9] = 1e5 * v[:200, :, 9] + 3e5  # beyond fp16
    v[200:, :, 10] = 2
    out, expected = attend(operations(tuning), q[:70], k, v, 200), sdpa(q[:70], k, v)
    for channels in (slice(0, 4), slice(9, 10), slice(10, 11), slice(11, None)):
        assert relative_error(out[..., channels], expected[..., channels]) < 0.05


@both
@every_tuning
@pytest.mark.parametrize("offset", [-30, 30])
def test_one_run_may_drown_the_other(operations, tuning, offset):
    q, k, v = heads(100)
    q += 1
    k[:3] += offset
    assert relative_error(attend(operations(tuning), q, k, v, 3), sdpa(q, k, v)) < 0.06


@both
@every_tuning
def test_equal_scores_average_the_real_values_and_not_the_padding(operations, tuning):
    q, k, v = heads(4)
    q.zero_()
    v[:] = torch.tensor([1.0, 2.0, 4.0, 9.0], device=v.device)[:, None, None]
    out = attend(operations(tuning), q, k, v, 2)
    assert torch.equal(out, torch.full_like(out, 4.0))


@both
@every_tuning
@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
@pytest.mark.parametrize("row", [2, 12], ids=["prefix", "target"])
def test_a_nan_is_not_quantized_away(operations, tuning, which, row):
    tensors = heads(20)
    tensors[which][row, 1, 5] = torch.nan
    out = attend(operations(tuning), *tensors, 10)
    assert out[row, 1].isnan().any()
    assert out[:, 0].isfinite().all()


@needs_gpu
@every_tuning
def test_long_sums_do_not_drift(tuning):
    q, k, v = heads(65536)
    v[:32768] += 1  # a mean over the run would be taken out; this is not
    k[:32768] += 0.2
    q += 0.5
    assert relative_error(attend(fused(tuning), q[:64], k, v, 0), sdpa(q[:64], k, v)) < 0.01
