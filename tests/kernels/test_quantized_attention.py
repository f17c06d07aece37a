import numpy as np
import pytest
import torch
import torch.nn.functional as F

from quickdit.kernels import attention_workspace, quantized_attention
from quickdit.kernels.attention import grouped, workspace
from quickdit.kernels.attention.grouped import attend_in_groups
from quickdit.kernels.operations import fused, twins
from quickdit.tests.support.devices import every_tuning, needs_gpu, randn
from quickdit.tests.support.measures import GIB, relative_error, vram_cap

both = pytest.mark.parametrize("operations", [fused, twins])


def inputs(batch=2, heads=3, q_len=70, k_len=150, head_dim=64, dtype=torch.bfloat16):
    """q in one of ComfyUI's layouts, k in the other, and v cut from a wider tensor."""
    q, k = (
        randn(batch, q_len, heads, head_dim, dtype=dtype).transpose(1, 2),
        randn(batch, heads, k_len, head_dim, dtype=dtype),
    )
    return q, k, randn(batch, k_len, heads, 2 * head_dim, dtype=dtype)[..., head_dim:].transpose(1, 2)


def attend(ops, q, k, v, key_mask=None, scale=None, budget=None, tokens_first=False):
    return attend_in_groups(ops, q, k, v, key_mask, scale, budget, tokens_first)


def sdpa(q, k, v, **options):
    return F.scaled_dot_product_attention(q.double(), k.double(), v.double(), **options)


@pytest.fixture
def allocations(monkeypatch):
    monkeypatch.setattr(grouped, "require", lambda *_: None)  # the self-check allocates too, once
    sizes, buffer = [], workspace._buffer
    monkeypatch.setattr(workspace, "_buffer", lambda nbytes, device: sizes.append(nbytes) or buffer(nbytes, device))
    return sizes


@every_tuning
@pytest.mark.parametrize("head_dim, dtype", [(64, torch.bfloat16), (128, torch.float16)])
def test_kernels_equal_twins_and_are_close_to_sdpa_in_either_layout(tuning, head_dim, dtype):
    q, k, v = inputs(head_dim=head_dim, dtype=dtype)
    out, expected = attend(fused(tuning), q, k, v, scale=0.1), attend(twins(tuning), q, k, v, scale=0.1)
    assert relative_error(out, expected) < 0.008
    assert relative_error(out, sdpa(q, k, v, scale=0.1)) < 0.023
    assert torch.equal(attend(fused(tuning), q.contiguous(), k, v.contiguous(), None, 0.1, None, True), out)


@both
@every_tuning
def test_a_masked_key_is_as_if_it_were_not_there(operations, tuning):
    ops, (q, k, v) = operations(tuning), inputs(batch=4, heads=2, q_len=9, k_len=300)
    mask = torch.stack([torch.rand(300) < 0.6, torch.arange(300) >= 298, torch.ones(300) > 0, torch.ones(300) < 0])
    for x in (k, v):
        x.transpose(1, 2)[~mask] = torch.nan
    out = attend(ops, q, k, v, mask)
    for row, kept in enumerate(mask[:3]):
        alone = q[row, None], k[row, None][:, :, kept], v[row, None][:, :, kept]
        assert relative_error(out[row], attend(ops, *alone)[0]) < 0.002
        assert relative_error(out[row], sdpa(*alone)[0]) < 0.023
    assert not out[3].any()


@both
@every_tuning
def test_groups_give_the_same_bits_in_the_bytes_that_were_planned(operations, tuning, allocations):
    ops, tensors = operations(tuning), inputs(batch=3, heads=3, q_len=20, k_len=40)
    mask = torch.rand(3, 40) < 0.7
    expected, one_head = attend(ops, *tensors, mask), workspace.plan(1, 1, 20, 40, 64, None).nbytes
    assert sum(allocations) == workspace.plan(3, 3, 20, 40, 64, None).nbytes
    for heads, groups in ((1, 9), (2, 6), (7, 2)):
        allocations.clear()
        assert torch.equal(attend(ops, *tensors, mask, budget=heads * one_head), expected)
        assert len(allocations) == groups
        assert allocations[0] == workspace.plan(3, 3, 20, 40, 64, heads * one_head).nbytes


@both
@every_tuning
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_wans_constant_image_keys_and_dead_channels_give_the_mean_of_the_values(operations, tuning, dtype):
    """Every score of a query is the same, and nothing is left of the keys once they are centred."""
    q, k, v = inputs(batch=1, q_len=20, k_len=257, head_dim=128, dtype=dtype)
    k = (3 * k[:, :, :1]).repeat(1, 1, 257, 1)
    k[:, 1], v[:, 2] = 0, v[:, 2, :1]
    v += 1
    v[..., 5], v[..., 77] = 0, 2.5
    out = attend(operations(tuning), q, k, v)
    torch.testing.assert_close(out.double(), v.double().mean(2, keepdim=True).expand_as(out), rtol=0.01, atol=0.005)
    assert not out[..., 5].any() and (out[..., 77] == 2.5).all()


@both
@every_tuning
@pytest.mark.parametrize("where", ["everywhere", "in some channels", "as the mean of some channels", "in some tokens"])
def test_qwen_images_values_near_1e5_stay_finite_and_right(operations, tuning, where):
    """They are past fp16's largest number. Each channel is held apart, or the large ones would hide the rest."""
    q, k, v = inputs(batch=1, heads=2, k_len=300, head_dim=128)
    if where == "everywhere":
        v *= 1e5
    elif where == "in some channels":
        v[..., ::9] *= 1e5
    elif where == "as the mean of some channels":
        v[..., ::9] = v[..., ::9] * 1e3 + 1e5
    else:
        v[:, :, ::30] *= 1e5
    out, expected = attend(operations(tuning), q, k, v), sdpa(q, k, v)
    assert max(map(relative_error, out.unbind(3), expected.unbind(3))) < 0.04


@pytest.mark.parametrize("mean", [0.0, 0.003, 0.1])
def test_the_error_does_not_grow_with_the_length(mean):
    q, k, v = inputs(batch=1, heads=1, q_len=64, k_len=178_560, dtype=torch.float32)
    q, k, v = (x.bfloat16() for x in (q, k, v + mean))
    assert relative_error(quantized_attention(q, k, v), sdpa(q, k, v)) < 0.023


def test_short_of_memory_it_takes_fewer_heads_or_says_so_before_allocating(monkeypatch, allocations):
    tensors, buffer = inputs(), workspace._buffer
    one_head = workspace.plan(1, 1, 70, 150, 64, None).nbytes
    with pytest.raises(torch.OutOfMemoryError, match=f"needs {one_head:,} bytes for one head, and has 100"):
        quantized_attention(*tensors, budget=100)
    assert not allocations
    expected = quantized_attention(*tensors)

    def scarce(nbytes, device):
        if nbytes > one_head:
            raise torch.OutOfMemoryError
        return buffer(nbytes, device)

    monkeypatch.setattr(workspace, "_buffer", scarce)
    assert torch.equal(quantized_attention(*tensors), expected)


@needs_gpu
def test_under_a_cap_it_plans_groups_that_fit_without_trying_larger_ones(allocations):
    tensors = inputs(batch=1, heads=32, q_len=9, k_len=40_000, head_dim=128)
    expected, whole = quantized_attention(*tensors), sum(allocations)
    allocations.clear()
    with vram_cap((torch.cuda.memory_allocated() + whole // 2) / GIB):
        assert torch.equal(quantized_attention(*tensors), expected)
    assert max(allocations) <= whole // 2


@pytest.mark.parametrize("budget", [1e5, np.float32(1e5), np.int32(100_000), float("inf")], ids=repr)
def test_a_budget_may_be_any_kind_of_number(budget):
    tensors, planned = inputs(), attention_workspace(2, 3, 70, 150, 64, budget=budget)
    assert type(planned.nbytes) is int
    assert planned.heads_per_group == (6 if budget > 1e5 else 2)  # a head takes 33,792 bytes
    assert torch.equal(quantized_attention(*tensors, budget=budget), quantized_attention(*tensors))


def test_the_public_function_keeps_qs_layout_and_matches_its_plan(allocations):
    q, k, v = (x.cpu() for x in inputs(head_dim=128))
    out = quantized_attention(q, k, v + 5)
    assert sum(allocations) == attention_workspace(2, 3, 70, 150, 128).nbytes
    assert relative_error(out - 5, sdpa(q, k, v)) < 0.1  # bf16 has steps of 1 / 32 there
    assert out.transpose(1, 2).is_contiguous()
    assert quantized_attention(k, k, v).is_contiguous()
    assert torch.equal(quantized_attention(q.mT.contiguous().mT, k, v + 5), out)
    assert quantized_attention(q[:, :, :0], k, v).shape == (2, 3, 0, 128)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda q, k, v: (q[0], k[0], v[0], {}), r"q must be \[B, H, Sq, D\]"),
        (lambda q, k, v: (q, k[:, :1], v[:, :1], {}), r"\[2, 1, 150, 64\]"),
        (lambda q, k, v: (q[..., :40], k[..., :40], v[..., :40], {}), "64 or 128, not 40"),
        (lambda q, k, v: (q.float(), k, v, {}), "must be all bf16, fp16 or fp32"),
        (lambda q, k, v: (q.requires_grad_(), k, v, {}), "no backward pass"),
        (lambda q, k, v: (q, k, v, {"key_mask": torch.zeros(2, 150)}), r"key_mask must be bool \[2, 150\]"),
        (lambda q, k, v: (q, k, v, {"scale": -1}), "scale must be positive"),
        (lambda q, k, v: (q, k, v, {"budget": float("nan")}), "budget must be a number of bytes"),
    ],
)
def test_a_wrong_input_is_named(change, message):
    *tensors, options = change(*inputs())
    with pytest.raises(ValueError, match=message):
        quantized_attention(*tensors, **options)
