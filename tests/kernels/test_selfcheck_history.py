"""The check that fills the GPU, and what is remembered between processes. A new `Operations` stands for a restart."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from quickdit.engine.doctor import findings
from quickdit.engine.qwen_image21.config import Config
from quickdit.engine.qwen_image21.loading import load_denoiser
from quickdit.kernels import selfcheck
from quickdit.kernels.common import disk_cache
from quickdit.kernels.gemm import Epilogue
from quickdit.kernels.operations import FUSED, fused, twins
from quickdit.kernels.selfcheck import Check, KernelFault, attention_check, fault_of, full_load, history
from quickdit.kernels.selfcheck.full_load import fault_under_load
from quickdit.tests.support.devices import DEVICE, TUNINGS, every_tuning, needs_gpu

SOUND = replace(twins(TUNINGS[86]), name=FUSED)
CHECKS = {"int8_gemm": Check("int8_gemm", torch.bfloat16), "attend": attention_check(torch.bfloat16)}
each_kernel = pytest.mark.parametrize("operation", CHECKS)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    state = SimpleNamespace(driver="580.1", crashed=False)
    monkeypatch.setattr(disk_cache, "cached_assets_path", lambda *_: tmp_path)
    monkeypatch.setattr(history, "_machine", lambda device: state.driver)
    for module in (selfcheck, findings):
        monkeypatch.setattr(module, "has_lost_context", lambda device: state.crashed)
    return state


def with_fault_when_full(operation, spoil):
    """The questions that are worked out by hand have fewer results than this."""

    def planted(*operands):
        getattr(SOUND, operation)(*operands)
        if (out := operands[3 if operation == "attend" else 4]).numel() > 100_000:
            spoil(out)

    return replace(SOUND, **{operation: planted})


@every_tuning
def test_sound_kernels_agree_with_their_twins_when_the_gpu_is_full(tuning):
    for check in [Check("int8_gemm", torch.bfloat16, Epilogue.SWIGLU), attention_check(torch.bfloat16, rope=True)]:
        assert fault_under_load(fused(tuning), DEVICE, check) is None


@each_kernel
def test_one_wrong_result_of_a_full_gpu_is_caught_in_every_process(machine, operation):
    for _ in range(2):
        ops = with_fault_when_full(operation, lambda out: out.view(-1)[-7].add_(3))
        assert "with the GPU full, 1 of" in fault_of(ops, DEVICE, CHECKS[operation])


@each_kernel
def test_so_is_a_last_bit_that_changes(machine, operation):
    flips = iter([0, 1])
    ops = with_fault_when_full(operation, lambda out: out.view(torch.int16).view(-1)[5].bitwise_xor_(next(flips)))
    assert "change from one call to the next" in fault_of(ops, DEVICE, CHECKS[operation])


@each_kernel
def test_it_runs_once_for_a_gpu_and_again_for_a_new_driver(machine, operation):
    calls = []
    for machine.driver, expected in [("580.1", 2), ("580.1", 2), ("590.4", 4)]:
        assert fault_of(with_fault_when_full(operation, calls.append), DEVICE, CHECKS[operation]) is None
        assert len(calls) == expected


def test_torchs_own_failure_is_not_the_kernels_and_the_check_is_tried_again(machine, monkeypatch, caplog):
    faulty = partial(with_fault_when_full, "int8_gemm", torch.Tensor.zero_)
    with monkeypatch.context() as patch:
        patch.setattr(full_load, "twins", Mock(side_effect=RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")))
        assert fault_of(faulty(), DEVICE, CHECKS["int8_gemm"]) is None
    assert "could not check int8_gemm" in caplog.text
    assert "with the GPU full" in fault_of(faulty(), DEVICE, CHECKS["int8_gemm"])


def crashing(machine, operation):
    def crash(*_):
        machine.crashed = True
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nand much advice")

    return replace(SOUND, **{operation: crash})


@pytest.mark.parametrize(
    "operation, path",
    [
        ("int8_gemm", ("exact", "8bit", False)),
        ("attend", ("int8", "exact", False)),
        ("norm_rope_", ("int8", "8bit", True)),
    ],
)
def test_a_crash_asks_for_a_restart_and_auto_then_avoids_that_kernel(machine, checkpoint, caplog, operation, path):
    with pytest.raises(KernelFault, match=r"crashed CUDA \(CUDA error: an illegal .* encountered\). Restart ComfyUI"):
        load_denoiser(checkpoint, device=DEVICE, ops=crashing(machine, operation))
    with pytest.raises(KernelFault, match=r"CUDA crashed earlier\. Restart"):  # and no other kernel takes the blame
        fault_of(replace(SOUND), DEVICE, Check("expand_int4"))

    machine.crashed = False
    denoiser = load_denoiser(checkpoint, device=DEVICE, ops=crashing(machine, operation))
    assert (
        denoiser.selection.precision.NAME,
        denoiser.selection.attention,
        denoiser.ops.norm_rope_ is SOUND.norm_rope_ and operation == "norm_rope_",
    ) == path
    assert ["only `quickdit doctor` tries it again" in message for message in caplog.messages] == [True]
    assert fault_of(replace(SOUND), DEVICE, Check("expand_int4")) is None
    with pytest.raises(KernelFault, match="crashed CUDA when it was last tried"):
        load_denoiser(checkpoint, "int8", "8bit", DEVICE, ops=replace(SOUND))


def test_doctor_tries_a_crashed_kernel_last_and_the_report_node_does_not(machine, monkeypatch):
    def failed(ops, retry):
        machine.crashed = False
        monkeypatch.setattr(findings, "operations_for", lambda device: ops)
        results = findings.examine(DEVICE, torch.bfloat16, Config().uses, retry)["kernels"]
        return {result["kernel"].split()[0] for result in results if not result["passed"]}

    assert failed(crashing(machine, "expand_int4"), True) > {"expand_int4", "int8_gemm"}
    assert failed(crashing(machine, "expand_int4"), True) == {"expand_int4"}
    assert machine.crashed
    assert failed(replace(SOUND), False) == {"expand_int4"}
    assert failed(replace(SOUND), True) == failed(replace(SOUND), False) == set()


@needs_gpu
def test_a_real_bad_access_is_remembered_by_the_next_process(elsewhere, tmp_path):
    script = """
import torch
from quickdit.kernels.common import cuda_launcher
from quickdit.kernels.operations import operations_for
from quickdit.kernels.selfcheck import KernelFault, fault_of, rope_check
from quickdit.kernels.rope import heads
heads.address_of = lambda x, device: 16
gpu = torch.device("cuda", 0)
try:
    print(fault_of(operations_for(gpu), gpu, rope_check(torch.bfloat16)))
except KernelFault as fault:
    print(fault)
"""
    options = elsewhere | {"env": elsewhere["env"] | {"HF_ASSETS_CACHE": str(tmp_path)}, "capture_output": True}
    first, second = (subprocess.run([sys.executable, "-c", script], **options).stdout.decode() for _ in range(2))
    assert "Restart ComfyUI" in first
    assert "when it was last tried" in second
