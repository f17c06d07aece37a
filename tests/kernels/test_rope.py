import comfy_kitchen as ck
import pytest
import torch

from quickdit.kernels.rope import NormRope, kernel, twin
from quickdit.tests.support.devices import every_dtype, randn
from quickdit.tests.support.measures import relative_error


def operands(rows, heads, dtype):
    angles = randn(rows, 64) * 3
    rope = torch.stack([angles.cos(), angles.sin()], -1)
    return randn(rows, 3, heads, 128, dtype=dtype) * 7, randn(128, dtype=dtype), randn(128, dtype=dtype), rope


def norm_rope_(module, qkv, q_weight, k_weight, table):
    for x, weight in ((qkv[:, 0], q_weight), (qkv[:, 1], k_weight)):
        module.norm_rope_(x, NormRope(weight, table, 1e-6))


def test_twin_equals_comfy_kitchen():
    qkv, q_weight, k_weight, rope = (x.cpu() for x in operands(5, 3, torch.float32))
    cos, sin = rope.unbind(-1)
    rotations = torch.stack([cos, -sin, sin, cos], -1).view(1, 5, 1, 64, 2, 2)
    q, k = ck.rms_rope(qkv[None, :, 0].clone(), qkv[None, :, 1].clone(), rotations, q_weight, k_weight, 1e-6)
    norm_rope_(twin, qkv, q_weight, k_weight, rope)
    torch.testing.assert_close(qkv[:, :2], torch.stack([q[0], k[0]], 1))


@every_dtype
@pytest.mark.parametrize("rows, heads", [(1, 2), (33, 6), (3, 32)])
def test_kernel_equals_twin_and_leaves_v(rows, heads, dtype):
    qkv, *rest = operands(rows, heads, dtype)
    expected = qkv.clone()
    norm_rope_(kernel, qkv, *rest)
    norm_rope_(twin, expected, *rest)
    assert relative_error(qkv[:, :2], expected[:, :2]) < 2e-4
    assert torch.equal(qkv[:, 2], expected[:, 2])
