import re

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from quickdit.tests.support import workflows
from quickdit.tests.support.fake_hub import sha256
from quickdit.tests.support.family_jobs import float_file
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.oracle import fuse_mlp
from quickdit.tests.support.random_weights import quantized_by_kitchen
from quickdit.tests.support.small_jobs import EDIT, described, graph, loading, patched, sampled_by_diffusers, unload


def test_the_nodes_inputs_are_as_promised(comfyui):
    nodes = comfyui.request("/object_info")
    assert nodes["QuickDiTLoader"]["input_order"]["required"] == ["unet_name", "precision", "attention", "sha256"]
    assert nodes["QuickDiTLoader"]["output"] == ["MODEL"]
    hub_inputs = ["model", "repo", "file", "revision", "sha256", "precision", "attention"]
    assert nodes["QuickDiTHubLoader"]["input_order"]["required"] == hub_inputs
    assert nodes["QuickDiTAttention"]["input_order"] == {"required": ["model"], "optional": ["min_tokens"]}
    assert nodes["QuickDiTDemo"]["input_order"]["required"] == ["precision", "attention"]
    assert nodes["QuickDiTDemo"]["output"] == ["MODEL", "CLIP", "VAE"]
    assert nodes["QuickDiTReport"]["input_order"]["optional"] == ["model", "after", "race"]


def test_the_model_is_of_comfyuis_classes_without_its_module(comfyui, fresh_copy):
    result = comfyui.run(described(graph(fresh_copy), by="StandInExpectQwen"))
    assert result.error is None
    assert "the stock module is built" not in result.log


@pytest.mark.parametrize("options", [{}, EDIT, {"cfg": 4.0, "batch": 2, **EDIT}], ids=["text", "edit", "cfg and batch"])
def test_the_ksampler_gets_what_diffusers_computes(comfyui, oracle, options):
    result = comfyui.run(graph(precision="exact", **options))
    assert relative_error(result.latent(), sampled_by_diffusers(oracle, **options)) < 1e-3


def test_a_stock_int8_file_in_a_folder_with_a_windows_name_and_a_pin(comfyui, oracle, checkpoint):
    (path := comfyui.models / "qwen" / "int8.safetensors").parent.mkdir()
    save_file(quantized_by_kitchen(fuse_mlp(load_file(checkpoint))), path)
    pin = sha256(path.read_bytes()).upper()
    result = comfyui.run(graph("qwen\\int8.safetensors", sha256=pin, **EDIT))
    assert relative_error(result.latent(), sampled_by_diffusers(oracle, **EDIT)) < 0.04
    assert ("model", path.stat().st_size, path.stat().st_size) in result.progress  # hashing
    assert ("sampler", 3, 3) in result.progress  # reading the outer layers and two blocks
    assert not result.warnings


def test_a_model_wrapper_is_honoured(comfyui, oracle):
    result = comfyui.run(patched("double velocity", precision="exact"))
    assert relative_error(result.latent(), sampled_by_diffusers(oracle, gain=2)) < 1e-3


def test_a_replaced_file_is_loaded_again(comfyui, fresh_copy):
    before, weights = comfyui.run(graph(fresh_copy)).latent(), load_file(comfyui.models / fresh_copy, backend="pread")
    save_file(weights | {"proj_out.weight": -weights["proj_out.weight"]}, comfyui.models / fresh_copy)
    assert relative_error(comfyui.run(graph(fresh_copy)).latent(), before) > 0.5


def test_an_interrupt_stops_the_job_and_the_next_is_right(comfyui):
    expected = comfyui.run(graph()).latent()
    result = comfyui.run(graph(steps=10000), interrupt_at=("sampler", 1))
    assert result.interrupted
    assert torch.equal(comfyui.run(graph()).latent(), expected)


@pytest.mark.parametrize(
    "kind, message", [("nan", "The step at sigma 0.666 gave NaN .* block 0, at attend"), ("raise", "a planted fault")]
)
def test_a_faulty_kernel_stops_the_job_and_the_next_is_right(comfyui, kind, message):
    expected = comfyui.run(graph()).latent()
    assert re.search(message, comfyui.run(patched(kind)).error)
    assert torch.equal(comfyui.run(graph()).latent(), expected)


def test_weights_that_stream_get_one_notice(comfyui):
    expected, result = comfyui.run(graph()).latent(), comfyui.run(patched("short of memory"))
    assert torch.equal(result.latent(), expected)
    assert ["short of VRAM" in text for text in result.warnings] == [True]
    assert not comfyui.run(graph()).warnings


@pytest.mark.parametrize("batch, cfg", [(2, 1.0), (3, 4.0)])
def test_each_picture_of_a_batch_has_the_bits_of_its_solo_run(comfyui, batch, cfg):
    together = comfyui.run(graph(batch=batch, cfg=cfg, **EDIT)).latent()
    for row in range(batch):
        job = graph(batch=batch, cfg=cfg, **EDIT)
        job |= {
            "all": job["latent"],
            "latent": workflows.node("LatentFromBatch", samples=["all", 0], batch_index=row, length=1),
        }
        assert torch.equal(comfyui.run(job).latent()[0], together[row])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"side": 5808}, "in the picture, and the limit is 131,072"),
        ({"batch": 1025, "side": 16}, "1,025 pictures"),
        ({"text": 16385}, "in the text"),
        ({"references": [[1, 1]] * 17}, "17 references"),
    ],
)
def test_a_job_past_a_limit_is_refused_before_any_weight_is_read(comfyui, fresh_copy, options, message):
    result = comfyui.run(graph(fresh_copy, **options))
    assert message in result.error
    assert not [report for report in result.progress if report[0] == "sampler"]


def test_unloading_moves_the_weights_off_and_they_come_back(comfyui):
    def loaded_bytes():
        return int(re.search(r"(\d+) bytes loaded", comfyui.run(loading("small.safetensors")).log)[1])

    expected = comfyui.run(graph()).latent()
    # Two blocks of 13 x 256 x 256 INT8 weights, and about 0.6M fp32 ones outside them.
    assert loaded_bytes() > 3.9e6
    unload(comfyui, graph())
    assert loaded_bytes() == 0
    result = comfyui.run(graph())
    assert loaded_bytes() < 4.2e6
    assert torch.equal(result.latent(), expected)
    assert "a model file is opened" not in result.log


@pytest.mark.slow
def test_twenty_jobs_with_unloads_between_leave_memory_flat(comfyui):
    held = []
    for job in range(20):
        made = graph(seed=job, steps=1, precision=("int8", "exact")[job // 2 % 2])
        assert comfyui.run(made).error is None
        unload(comfyui, made)
        if job in (3, 19):
            report = comfyui.run(loading("small.safetensors", precision="exact")).log
            held.append(
                (int(re.search(r"(\d+) bytes of tensors", report)[1]), psutil.Process(comfyui.pid).memory_info().rss)
            )
    # One leaked model for each load would be 50 MB.
    assert held[1][0] - held[0][0] < 1e5
    assert held[1][1] - held[0][1] < 30e6


def test_another_text_encoder_or_a_bad_slot_is_named(comfyui):
    assert "this model's text encoder" in comfyui.run(workflows.sample_file("small.safetensors", 3584)).error
    assert "slots[0] is 10" in comfyui.run(graph(references=[[2, 2]], slots=[10])).error


def test_a_slot_without_a_reference_is_ignored(comfyui):
    assert torch.equal(*(comfyui.run(graph(references=[[2, 4]], slots=slots)).latent() for slots in ([2, 5], [2])))


def test_an_old_comfyui_is_told_to_update(comfyui, machine, fresh_copy):
    machine(has_latent_format=False)
    assert "update ComfyUI" in comfyui.run(graph(fresh_copy)).error


def test_where_kernels_cannot_launch_the_stock_loader_gets_the_verified_file(comfyui, machine, fresh_copy):
    flux = float_file(comfyui, "flux-1")
    torch.save({}, comfyui.models / "pickle.ckpt")
    machine(launch_problem="this GPU has 7.5")

    def load(name, **options):
        return comfyui.run(loading(name, **options))

    for name, model_class in ((fresh_copy, "QwenImage21"), (flux, "Flux")):
        result = load(name)
        assert f"model class: {model_class}," in result.log
        assert re.search(r"own loader.*this GPU has 7\.5", result.warnings[0])
        assert "not the pinned file" in load(name, sha256="a" * 64).error
    assert "is a pickle" in load("pickle.ckpt").error


def test_where_the_stock_loader_fails_too_the_engine_runs(comfyui, machine, fresh_copy):
    expected = comfyui.run(graph()).latent()
    machine(launch_problem="this GPU has 7.5", stock_opens=False)
    result = comfyui.run(graph(fresh_copy))
    assert "an unknown model" in result.warnings[0]
    assert torch.equal(result.latent(), expected)
