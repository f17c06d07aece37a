"""Which operations a device gets, and the reason when it is not the kernels."""

import contextlib
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from quickdit.kernels import gpu, operations
from quickdit.kernels.common import cuda_launcher

GPU = torch.device("cuda", 0)


def forget_the_machine():
    for cached in (operations.launch_problem, operations.triton_problem, gpu._capability):
        cached.cache_clear()


@pytest.fixture
def machine(monkeypatch):
    """An RTX 40, until a test says otherwise."""
    monkeypatch.delenv("TRITON_OVERRIDE_ARCH", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    forget_the_machine()
    yield monkeypatch
    forget_the_machine()


def assert_twins_because(reason, device=GPU):
    assert reason in operations.launch_problem(device)
    assert operations.operations_for(device).name == "PyTorch operations"


def test_rtx_20(machine):
    machine.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert_twins_because("this GPU has 7.5")


def test_amd(machine):
    machine.setattr(torch.version, "hip", "7.0")
    assert_twins_because("AMD")


def test_apple():
    assert_twins_because("'mps'", torch.device("mps"))


@pytest.mark.parametrize("fault", [OSError("libnvrtc.so.12 is missing"), RuntimeError("CUDA_ERROR_NO_BINARY_FOR_GPU")])
def test_a_kernel_that_cannot_be_compiled_or_loaded(machine, fault):
    machine.setattr(cuda_launcher, "load", Mock(side_effect=fault))
    assert_twins_because(str(fault))


@pytest.mark.parametrize("installed", [None, SimpleNamespace(__version__="3.3.1.post19")], ids=["none", "old"])
def test_without_a_fitting_triton_the_kernels_still_run_and_one_command_gets_it(machine, installed):
    machine.setattr(cuda_launcher, "load", Mock())
    machine.setitem(sys.modules, "triton", installed)
    machine.setattr(sys, "platform", "win32")
    assert operations.launch_problem(GPU) is None
    problem = operations.operations_for(GPU).missing_triton()
    assert ("this is 3.3.1" if installed else "cannot be imported") in problem
    assert problem.endswith(f'run: "{sys.executable}" -m pip install "triton-windows>=3.6"')


@pytest.mark.parametrize("generation, table", [(80, 80), (87, 86), (88, 86), (103, 100), (121, 120)])
def test_a_gpu_without_a_table_takes_its_familys(generation, table):
    assert gpu.tuning_for(generation) is gpu.TUNINGS[table]


def test_an_unknown_family_is_asked_for_nothing_special():
    tuning = gpu.tuning_for(130)
    assert not (tuning.hopper or tuning.fast_fp8 or tuning.block_scaled or tuning.int4 or tuning.nvfp4)
