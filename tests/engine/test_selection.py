"""Which precision runs on which generation, and what takes over from a kernel that fails."""

from dataclasses import replace

import pytest
import torch

from quickdit.engine import selection
from quickdit.engine.qwen_image21.loading import load_denoiser
from quickdit.engine.qwen_image21.model import Model
from quickdit.kernels import operations
from quickdit.kernels.gpu import TUNINGS, tuning_for
from quickdit.kernels.operations import fused, twins
from quickdit.kernels.selfcheck import KernelFault
from quickdit.tests.support.devices import DEVICE, every_path
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.oracle import CONTEXT_DIM
from quickdit.tests.support.random_weights import quantized_by_kitchen


def velocity_of(denoiser):
    torch.manual_seed(0)
    model = Model(denoiser)
    return model.step(model.prefill(torch.randn(1, 5, CONTEXT_DIM), (5, 6)), torch.randn(1, 64, 5, 6), 0.5)


def opened(path, precision="auto", attention="auto", generation=86, broken=()):
    ops = replace(twins(tuning_for(generation)), **dict.fromkeys(broken, lambda *operands: 1 / 0))
    return load_denoiser(path, precision, attention, "cpu", ops=ops)


@every_path
def test_the_whole_model_errs_on_the_kernels_as_on_their_twins(checkpoint, precision, tuning):
    expected = velocity_of(load_denoiser(checkpoint, "exact", device=DEVICE, dtype=torch.float32))
    denoiser = load_denoiser(checkpoint, precision, device=DEVICE, ops=twins(tuning))
    on_twins, denoiser.ops = relative_error(velocity_of(denoiser), expected), fused(tuning)
    assert on_twins < {"int8": 0.04, "mxfp8": 0.1, "int4": 0.2, "int4-a4": 0.3, "nvfp4": 0.3}[precision]
    assert relative_error(velocity_of(denoiser), expected) == pytest.approx(on_twins, rel=0.15)


@pytest.mark.parametrize(
    "precision, generation, runs_as, notice",
    [
        *(("mxfp8", n, "int8", "runs mxfp8 as int8") for n in (80, 86, 89, 130)),
        *(("mxfp8", n, "mxfp8", None) for n in (90, 100, 103, 120, 121)),
        *(("int4-a4", n, "int4-a4", None) for n in (80, 86, 87, 89)),
        *(("int4-a4", n, "int4-a4", "computes in 8 bits") for n in (90, 100, 120)),
        *(("nvfp4", n, "nvfp4", None) for n in (120, 121)),
        *(("nvfp4", n, "int8", "runs nvfp4 as int8") for n in (86, 89, 90, 100, 130)),
        *(("fastest", n, "int4-a4", None) for n in (80, 86, 89)),
        *(("fastest", n, "int8", None) for n in (90, 100, 130)),
        (" Fastest", 120, "nvfp4", None),
    ],
)
def test_a_generation_runs_what_it_has_and_says_so(checkpoint, caplog, precision, generation, runs_as, notice):
    assert runs_as == opened(checkpoint, precision, generation=generation).selection.precision.NAME
    assert [notice in message for message in caplog.messages] == [True] * bool(notice)


def test_a_w4a4_file_keeps_its_codes_where_int4_is_emulated(weights, saved, caplog):
    path = saved(quantized_by_kitchen(weights, "int4-a4"))
    denoiser = opened(path, generation=120)
    assert denoiser.selection.precision.NAME == "int4"
    assert ["computes in 8 bits" in message for message in caplog.messages] == [True]
    assert torch.equal(velocity_of(denoiser), velocity_of(opened(path, "int4", generation=120)))
    assert relative_error(velocity_of(denoiser), velocity_of(opened(path, "exact"))) < 0.04


def test_a_file_of_mixed_formats_runs_as_int8_and_another_precision_by_name(weights, saved, caplog):
    first = {key: x for key, x in weights.items() if key.startswith("transformer_blocks.0")}
    rest = {key: x for key, x in weights.items() if key not in first}
    path = saved(quantized_by_kitchen(first, "int8") | quantized_by_kitchen(rest, "int4"))
    assert [opened(path, choice).selection.precision.NAME for choice in ("auto", "int4")] == ["int8", "int4"]
    assert "as asym_w4a8_int8, which precision int4 reads. QuickDiT converts it to int8" in caplog.messages[0]
    assert "as int8_tensorwise, which precision int8 reads. QuickDiT converts it to int4" in caplog.messages[1]


@pytest.mark.parametrize(
    "stored, broken, runs_as",
    [
        ("int4-a4", ["int4_gemm"], "int4"),
        ("int4-a4", ["int4_gemm", "expand_int4"], "int8"),
        ("int4", ["int8_gemm"], "exact"),
        ("mxfp8", ["fp8_gemm"], "int8"),
        ("nvfp4", ["nvfp4_gemm"], "int8"),
        ("nvfp4", ["quantize_nvfp4"], "int8"),
        ("int8", ["int8_gemm"], "exact"),
    ],
)
def test_under_auto_the_next_precision_takes_over_and_by_name_it_fails(weights, saved, caplog, stored, broken, runs_as):
    path, generation = saved(quantized_by_kitchen(weights, stored)), {"mxfp8": 90, "nvfp4": 120}.get(stored, 86)
    denoiser = opened(path, generation=generation, broken=broken)
    assert runs_as == denoiser.selection.precision.NAME
    assert all(kernel in caplog.text for kernel in broken)
    assert f"goes on with {runs_as}" in caplog.text
    assert relative_error(velocity_of(denoiser), velocity_of(opened(path, "exact"))) < 0.04
    with pytest.raises(
        KernelFault, match=f"cannot run {stored}: the kernel {broken[0]}.* failed its self-check on the cpu"
    ):
        opened(path, stored, generation=generation, broken=broken)


@pytest.mark.parametrize("generation, broken", [(86, "int4_gemm"), (120, "nvfp4_gemm")])
def test_under_fastest_int8_takes_over(checkpoint, caplog, generation, broken):
    denoiser = opened(checkpoint, "fastest", generation=generation, broken=[broken])
    assert [f"goes on with int8, because the kernel {broken}" in message for message in caplog.messages] == [True]
    assert torch.equal(velocity_of(denoiser), velocity_of(opened(checkpoint, "int8")))


def test_fastest_is_int8_on_the_cpu_and_auto_where_the_kernels_cannot_run(weights, saved, monkeypatch):
    path = saved(quantized_by_kitchen(weights, "int4"))
    assert load_denoiser(path, "fastest", device="cpu").selection.precision.NAME == "int8"
    monkeypatch.setattr(selection, "launch_problem", lambda device: "they need an NVIDIA GPU")
    assert opened(path, "fastest").selection.precision.NAME == "int4"


def test_so_does_attention(checkpoint, caplog):
    denoiser = opened(checkpoint, broken=["attend"])
    assert "goes on with exact attention" in caplog.text
    assert torch.equal(velocity_of(denoiser), velocity_of(opened(checkpoint, attention="exact")))
    with pytest.raises(KernelFault, match="cannot run 8bit: the kernel attention"):
        opened(checkpoint, attention="8bit", broken=["attend"])


@pytest.mark.parametrize(
    "precision, runs_as, notice", [("auto", "int8", "as int8"), ("int4", "int4", "on slow PyTorch")]
)
def test_without_triton_int8_runs_and_another_precision_says_what_to_install(
    weights, saved, caplog, monkeypatch, precision, runs_as, notice
):
    monkeypatch.setattr(operations, "triton_problem", lambda: "Triton is too old. Run this")
    monkeypatch.setattr(operations, "import_module", lambda *_: 1 / 0)
    path = saved(quantized_by_kitchen(weights, "int4"))
    denoiser = load_denoiser(path, precision, device=DEVICE, ops=fused.__wrapped__(TUNINGS[86]))
    assert runs_as == denoiser.selection.precision.NAME
    assert notice in caplog.messages[0] and caplog.messages[0].endswith("Run this")
    assert relative_error(velocity_of(denoiser).cpu(), velocity_of(opened(path, "exact"))) < 0.04


def test_each_generation_has_a_table():
    assert list(TUNINGS) == [80, 86, 89, 90, 100, 120]
