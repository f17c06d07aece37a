"""Rows that lie past 2^31 and 2^32 elements. The pages between them are never touched, and so cost no RAM."""

import pytest
import torch

from quickdit.kernels.gemm import Epilogue
from quickdit.kernels.operations import fused
from quickdit.tests.support.devices import DEVICE, every_tuning, randn

ROWS, STRIDE = 5, 2**30 + 1024  # the stride fits 32 bits; twice and four times it do not


@pytest.fixture(scope="module")
def memory():
    return torch.empty((ROWS - 1) * STRIDE + 1024, dtype=torch.bfloat16, device=DEVICE)


def launch_everything(ops, x):
    """x [ROWS, 1024] is read and written by every kernel that takes a stride."""
    torch.manual_seed(0)
    x.copy_(randn(ROWS, 1024))
    weight = torch.randint(-127, 127, (1024, 1024), dtype=torch.int8).to(DEVICE), randn(1024) / 2000
    ops.int8_gemm(*ops.rotate_quantize(x, None, 0.0), *weight, x, Epilogue.ADD_GATED, randn(1024, dtype=x.dtype))
    q, k, v, out = x.unflatten(1, (4, 2, 128)).unbind(1)
    ops.norm_rope_(q, k, randn(128, dtype=x.dtype), randn(128, dtype=x.dtype), randn(ROWS, 64, 2), 1e-6)
    run = ops.quantize_keys(k, v)
    ops.attend(ops.quantize_queries(q, None, run), None, run, out)
    return x.clone()


@every_tuning
def test_far_rows_give_the_bits_of_near_ones(memory, tuning):
    near, far = memory.new_empty(ROWS, 1024), memory.as_strided((ROWS, 1024), (STRIDE, 1))
    assert torch.equal(launch_everything(fused(tuning), far), launch_everything(fused(tuning), near))
