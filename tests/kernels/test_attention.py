import random

import comfy_kitchen as ck
import pytest
import torch
import torch.nn.functional as F

from quickdit.engine.qwen_image21.layout import as_matrices
from quickdit.kernels.attention import kernel
from quickdit.kernels.common import cuda_launcher
from quickdit.kernels.operations import fused, twins
from quickdit.kernels.rope import NormRope
from quickdit.tests.support.devices import TUNINGS, assert_same_codes, every_dtype, every_tuning, randn
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.random_weights import with_sink

with_and_without_rope = pytest.mark.parametrize("rope", [False, True], ids=["", "rope"])
both = pytest.mark.parametrize("operations", [fused, twins])
# (queries, prefix, target): around the tiles' edges, then seeded ones
LENGTHS = [(1, 0, 1), (1, 1, 1), (64, 128, 256), (65, 127, 129), (15, 0, 15), (3, 4200, 5)]
LENGTHS += [tuple(random.Random(seed).sample(range(1, 300), 3)) for seed in range(3)]


def heads(length, dtype=torch.bfloat16):
    """q, k and v as the block has them: views of one buffer."""
    return randn(length, 3, 2, 128, dtype=dtype).unbind(1)


def attend(ops, q, k, v, split):
    prefix = ops.quantize_keys(k[:split], v[:split]) if split else None
    ops.attend(q, prefix, ops.quantize_keys(k[split:], v[split:]), out := torch.full_like(q, torch.nan))
    return out


def any_norm_rope(length, dtype):
    angles = randn(length, 64) * 3
    return NormRope(1 + randn(128, dtype=dtype) / 4, torch.stack([angles.cos(), angles.sin()], -1), 1e-6)


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(*(x.transpose(0, 1).double() for x in (q, k, v))).transpose(0, 1)


@every_dtype
@with_and_without_rope
def test_quantized_keys_equal_their_twins(dtype, rope):
    for length in (1, 63, 128, 301, 4200):
        (_, k, v), norm_rope = heads(length, dtype), any_norm_rope(length, dtype) if rope else None
        k += 3
        v[:, 0] -= 9
        found, expected = (ops(TUNINGS[86]).quantize_keys(k, v, norm_rope) for ops in (fused, twins))
        assert found.length == length
        for name in ("key_mean", "key_scale", "value_mean", "value_scale"):
            torch.testing.assert_close(getattr(found, name), getattr(expected, name), rtol=1e-3, atol=1e-5)
        assert_same_codes(found.values, expected.values)
        if length > 1:  # a lone key is its own mean, and its codes are those of a rounding error
            assert_same_codes(found.keys, expected.keys)


@every_tuning
@every_dtype
@with_and_without_rope
def test_attention_kernel_equals_twin_and_writes_nothing_else(tuning, dtype, rope):
    twin = twins(tuning)
    for rows, prefix_length, target_length in LENGTHS:
        prefix = twin.quantize_keys(*(x + 0.2 for x in heads(prefix_length)[1:])) if prefix_length else None
        target, q = twin.quantize_keys(*heads(target_length)[1:]), heads(rows, dtype)[0] * 2
        norm_rope = any_norm_rope(rows, dtype) if rope else None
        out, expected = q.new_zeros(2, rows + 1, 2, 128)
        fused(tuning).attend(q, prefix, target, out[:-1], norm_rope)
        twin.attend(q, prefix, target, expected[:-1], norm_rope)
        assert relative_error(out, expected) < 0.003, (rows, prefix_length, target_length)
        assert not out[-1].any()


@both
@every_tuning
def test_the_norm_and_rope_inside_attention_are_comfy_kitchens(operations, tuning):
    ops, (q, k, v), q_rope = operations(tuning), heads(200, torch.float32), any_norm_rope(200, torch.float32)
    k_rope, before = q_rope._replace(weight=q_rope.weight.flip(0)), torch.stack([q, k])
    rotations = as_matrices(q_rope.table[None]).cpu()
    roped = ck.rms_rope(
        q[None].cpu().clone(), k[None].cpu().clone(), rotations, q_rope.weight.cpu(), k_rope.weight.cpu(), 1e-6
    )
    ops.attend(q, None, ops.quantize_keys(k, v, k_rope), out := torch.empty_like(q), q_rope)
    assert relative_error(out.cpu(), sdpa(roped[0][0], roped[1][0], v.cpu())) < 0.023
    assert torch.equal(torch.stack([q, k]), before)


@every_tuning
def test_a_long_job_goes_in_short_launches_with_the_same_bits(tuning, monkeypatch):
    (q, k, v), launched, launch = heads(700), [], cuda_launcher.Kernel.launch
    expected = attend(fused(tuning), q, k[:9], v[:9], 4)
    monkeypatch.setattr(kernel, "OPERATIONS_A_MULTIPROCESSOR", 1)
    monkeypatch.setattr(kernel, "multiprocessors", lambda device: 1)
    monkeypatch.setattr(cuda_launcher.Kernel, "launch", lambda *x: (launched.append(x[0].name), launch(*x)))
    assert torch.equal(attend(fused(tuning), q, k[:9], v[:9], 4), expected)
    assert launched.count("attention_kernel") > 3


def test_no_launch_of_a_3k_clip_would_take_a_slow_card_half_a_second(monkeypatch):
    launches, x = [], torch.empty(178_560, 32, 128, dtype=torch.bfloat16, device="meta")
    monkeypatch.setattr(kernel, "multiprocessors", lambda device: 16)  # a laptop's RTX 3050
    monkeypatch.setattr(cuda_launcher.Kernel, "launch", lambda _, __, blocks, *rest: launches.append(blocks))
    keys = fused(TUNINGS[86]).quantize_keys(x, x)
    launches.clear()
    fused(TUNINGS[86]).attend(x, None, keys, x)
    rate = 16 * 4096 * 1e9 / 4  # 4,096 INT8 operations a clock at 1 GHz, of which a quarter are reached
    assert max(launches) / sum(launches) * 4 * 32 * 178_560**2 * 128 / rate < 0.5


@both
@every_tuning
@pytest.mark.parametrize("split", [0, 7, 300])
def test_close_to_sdpa_on_gaussian_inputs(operations, tuning, split):
    q, k, v = heads(450)
    # Rounding errs by a step / sqrt(12): 0.007 for q, 0.009 for k, 0.007 for v and 0.01 for the weights.
    assert relative_error(attend(operations(tuning), q[:70], k, v, split), sdpa(q[:70], k, v)) < 0.023


@both
@every_tuning
def test_close_to_sdpa_with_outliers_and_segments_of_different_statistics(operations, tuning):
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
def test_one_segment_may_drown_the_other(operations, tuning, offset):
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


@both
@every_tuning
@pytest.mark.parametrize("lead", [13, 15])
def test_keys_behind_a_sink_still_count(operations, tuning, lead):
    q, k, v = (x[0].transpose(0, 1) for x in with_sink(*randn(3, 1, 1, 32768, 128, dtype=torch.bfloat16), lead))
    assert relative_error(attend(operations(tuning), q[:64], k, v, 0), sdpa(q[:64], k, v)) < 0.13


@both
@every_tuning
def test_scores_that_rise_from_tile_to_tile_or_are_huge_stay_right(operations, tuning):
    q, k, v = heads(640, torch.float32)
    q[..., 0], k[..., 0] = 8, torch.arange(640, device=k.device)[:, None] // 128 * 40.0  # 41 doublings a tile
    assert relative_error(attend(operations(tuning), q[:20], k, v, 130), sdpa(q[:20], k, v)) < 0.25
    q, k, v = heads(300, torch.float32)  # each query finds its own key, by scores of about 100,000 or 3 million
    for size in (100, 500):
        assert relative_error(attend(operations(tuning), size * k, size * k, v, 130), v) < 0.023


@every_tuning
def test_long_sums_do_not_drift(tuning):
    q, k, v = heads(65536)
    v[:32768] += 1  # a mean over the segment would be taken out; this is not
    k[:32768] += 0.2
    q += 0.5
    assert relative_error(attend(fused(tuning), q[:64], k, v, 0), sdpa(q[:64], k, v)) < 0.01
