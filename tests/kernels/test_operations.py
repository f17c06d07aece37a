"""Which operations a device gets, and the reason when it is not the kernels."""

import contextlib
import sys

import pytest
import torch
import triton

from quickdit.kernels import gpu, operations
from quickdit.kernels.quantize import kernel

GPU = torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch):
    """An RTX 40, until a test says otherwise."""
    monkeypatch.delenv("TRITON_OVERRIDE_ARCH", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    operations.launch_problem.cache_clear()
    yield monkeypatch
    operations.launch_problem.cache_clear()


def assert_twins_because(reason, device=GPU):
    assert reason in operations.launch_problem(device)
    assert operations.operations_for(device).name == "torch operations"


def test_rtx_20(machine):
    machine.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert_twins_because("this GPU has 7.5")


def test_amd(machine):
    machine.setattr(torch.version, "hip", "7.0")
    assert_twins_because("AMD")


def test_apple():
    assert_twins_because("'mps'", torch.device("mps"))


def test_no_triton(machine):
    machine.setitem(sys.modules, "triton", None)
    assert_twins_because("triton-windows")


def test_old_triton(machine):
    machine.setattr(triton, "__version__", "3.3.1.post19")
    assert_twins_because("this is 3.3.1")


def test_triton_that_imports_but_cannot_launch(machine):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    machine.setattr(torch.cuda, "device", contextlib.nullcontext)
    machine.setattr(torch, "ones", lambda *_, **__: None)
    machine.setattr(kernel, "rotate_quantize", fail)
    machine.setattr(operations, "fused", operations.fused.__wrapped__)
    assert_twins_because("Failed to find C compiler")


@pytest.mark.parametrize("generation", [80, 86, 87])
def test_cards_without_fp8_or_descriptors_get_neither(generation):
    tuning = gpu.tuning_for(generation)
    assert (tuning.value_dtype, tuning.descriptors) == (torch.float16, False)
