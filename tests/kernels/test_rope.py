import comfy_kitchen as ck
import pytest
import torch

from quickdit.bench.workloads import relative_error
from quickdit.kernels.rope import kernel, twin
from quickdit.tests.support.devices import every_dtype, randn


def operands(rows, heads, dtype):
    angles = randn(rows, 64) * 3
    rope = torch.stack([angles.cos(), angles.sin()], -1)
    return randn(rows, 3, heads, 128, dtype=dtype) * 7, randn(128, dtype=dtype), randn(128, dtype=dtype), rope


def test_twin_equals_comfy_kitchen():
    qkv, q_weight, k_weight, rope = (x.cpu() for x in operands(5, 3, torch.float32))
    cos, sin = rope.unbind(-1)
    rotations = torch.stack([cos, -sin, sin, cos], -1).view(1, 5, 1, 64, 2, 2)
    q, k = ck.rms_rope(qkv[None, :, 0].clone(), qkv[None, :, 1].clone(), rotations, q_weight, k_weight, 1e-6)
    twin.norm_rope_(qkv[:, 0], qkv[:, 1], q_weight, k_weight, rope, 1e-6)
    torch.testing.assert_close(qkv[:, :2], torch.stack([q[0], k[0]], 1))


@every_dtype
@pytest.mark.parametrize("rows, heads", [(1, 2), (33, 6), (3, 32)])
def test_kernel_equals_twin_and_leaves_v(rows, heads, dtype):
    qkv, *rest = operands(rows, heads, dtype)
    expected = qkv.clone()
    kernel.norm_rope_(qkv[:, 0], qkv[:, 1], *rest, 1e-6)
    twin.norm_rope_(expected[:, 0], expected[:, 1], *rest, 1e-6)
    assert relative_error(qkv[:, :2], expected[:, :2]) < 2e-4
    assert torch.equal(qkv[:, 2], expected[:, 2])
