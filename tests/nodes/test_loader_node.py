import hashlib
import re
import shutil
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file

from quickdit.bench.random_weights import quantized_by_kitchen
from quickdit.bench.workloads import relative_error
from quickdit.demo.sampling import schedule
from quickdit.tests.support import workflows
from quickdit.tests.support.oracle import CONTEXT_DIM, diffusers_velocity, fuse_mlp
from quickdit.tests.support.workflows import node, through

EDIT = {"references": [[2, 4], [4, 4]], "slots": [2, 5]}


def graph(name="small.safetensors", **options):
    return workflows.sample_file(name, CONTEXT_DIM, **options)


def patched(kind, **options):
    return through(graph(**options), "StandInPatch", kind=kind)


def sampled_by_diffusers(oracle, cfg=1.0, batch=1, references=(), slots=(), gain=1):
    """Four Euler steps from ComfyUI's noise for seed 0, on what StandInTextEncode gives."""

    def velocity(seed, latent, sigma):
        generator = torch.Generator().manual_seed(seed)
        context = torch.randn(1, 9, CONTEXT_DIM, generator=generator).expand(batch, -1, -1)
        pictures = [torch.randn(1, 64, *size, generator=generator) for size in references]
        return gain * diffusers_velocity(oracle, latent, torch.full((batch,), sigma), context, pictures, slots)

    latent = torch.randn(batch, 64, 6, 6, generator=torch.manual_seed(0))
    for sigma, following in pairwise(schedule(4)):
        latent = latent + (following - sigma) * torch.lerp(velocity(2, latent, sigma), velocity(1, latent, sigma), cfg)
    return latent


@pytest.fixture
def machine(host):
    def pretend(has_latent_format=True, launch_problem=""):
        change = node("StandInMachine", has_latent_format=has_latent_format, launch_problem=launch_problem)
        assert host.run({"machine": change}).error is None

    yield pretend
    pretend()


@pytest.fixture
def fresh_copy(host, checkpoint, request):
    """A name that ComfyUI has not loaded yet."""
    return shutil.copy(checkpoint, host.models / f"{request.node.name}.safetensors").name


def test_the_nodes_inputs_are_as_promised(host):
    nodes = host.request("/object_info")
    assert nodes["QuickDiTLoader"]["input_order"]["required"] == ["unet_name", "precision", "attention", "sha256"]
    assert nodes["QuickDiTLoader"]["output"] == ["MODEL"]
    assert nodes["QuickDiTDemo"]["input_order"]["required"] == ["precision", "attention"]
    assert nodes["QuickDiTDemo"]["output"] == ["MODEL", "CLIP", "VAE"]


@pytest.mark.parametrize("options", [{}, EDIT, {"cfg": 4.0, "batch": 2, **EDIT}], ids=["text", "edit", "cfg and batch"])
def test_the_ksampler_gets_what_diffusers_computes(host, oracle, options):
    result = host.run(graph(precision="exact", **options))
    assert relative_error(result.latent(), sampled_by_diffusers(oracle, **options)) < 1e-3


def test_a_stock_int8_file_in_a_folder_with_a_windows_name_and_a_pin(host, oracle, checkpoint):
    (path := host.models / "qwen" / "int8.safetensors").parent.mkdir()
    save_file(quantized_by_kitchen(fuse_mlp(load_file(checkpoint))), path)
    pin = hashlib.sha256(path.read_bytes()).hexdigest().upper()
    result = host.run(graph("qwen\\int8.safetensors", sha256=pin, **EDIT))
    assert relative_error(result.latent(), sampled_by_diffusers(oracle, **EDIT)) < 0.04
    assert ("model", 2, 2) in result.progress
    assert not result.shown


def test_each_prompt_is_prefilled_once_a_job(host):
    rows = re.findall(r"block on (\d+) rows", host.run(patched("log rows", cfg=4.0, batch=2, **EDIT)).log)
    # Two blocks; two prompts of 9 + 8 + 16 tokens; four steps of two pictures for each.
    assert (rows.count("33"), rows.count("36"), len(rows)) == (2 * 2, 2 * 2 * 4 * 2, 36)


def test_a_model_wrapper_is_honoured(host, oracle):
    result = host.run(patched("double velocity", precision="exact"))
    assert relative_error(result.latent(), sampled_by_diffusers(oracle, gain=2)) < 1e-3


def test_a_replaced_file_is_loaded_again(host, fresh_copy):
    before, weights = host.run(graph(fresh_copy)).latent(), load_file(host.models / fresh_copy, backend="pread")
    save_file(weights | {"proj_out.weight": -weights["proj_out.weight"]}, host.models / fresh_copy)
    assert relative_error(host.run(graph(fresh_copy)).latent(), before) > 0.5


def test_an_interrupt_stops_the_job_and_the_next_is_right(host):
    expected = host.run(graph()).latent()
    result = host.run(graph(steps=10000), interrupt_at=("sampler", 1))
    assert result.interrupted
    assert torch.equal(host.run(graph()).latent(), expected)


@pytest.mark.parametrize(
    "kind, message", [("nan", "the step at sigma 0.666 gave NaN .* block 0, at attend"), ("raise", "a planted fault")]
)
def test_a_faulty_kernel_stops_the_job_and_the_next_is_right(host, kind, message):
    expected = host.run(graph()).latent()
    assert re.search(message, host.run(patched(kind)).error)
    assert torch.equal(host.run(graph()).latent(), expected)


@pytest.mark.parametrize("kind, notice", [("short of memory", "short of VRAM"), ("cache in RAM", "Cache node's")])
def test_what_changes_only_speed_or_memory_gets_one_notice(host, kind, notice):
    expected, result = host.run(graph()).latent(), host.run(patched(kind))
    assert torch.equal(result.latent(), expected)
    assert [notice in text for text in result.shown] == [True]
    assert not host.run(graph()).shown


def test_unloading_moves_the_weights_off_and_they_come_back(host):
    def loaded_bytes():
        report = node("StandInDescribe", model=["model", 0], run=graph()["positive"]["inputs"]["run"])
        return int(re.search(r"(\d+) bytes loaded", host.run({"model": graph()["model"], "report": report}).log)[1])

    expected = host.run(graph()).latent()
    # Two blocks of 13 x 256 x 256 INT8 weights, and about 0.6M fp32 ones outside them.
    assert 3.9e6 < loaded_bytes() < 4.2e6
    host.request("/free", {"unload_models": True})
    host.run({"wait": node("StandInMachine", has_latent_format=True, launch_problem="")})  # it frees between jobs
    assert loaded_bytes() == 0
    assert torch.equal(host.run(graph()).latent(), expected)


def test_bad_files_are_named(host):
    (host.models / "page.safetensors").write_text("<html></html>")
    assert "page.safetensors is not a whole safetensors file" in host.run(graph("page.safetensors")).error
    assert "small.safetensors is not the pinned file" in host.run(graph(sha256="a" * 64)).error
    outside = shutil.copy(host.models / "small.safetensors", host.base / "models" / "outside.safetensors")
    for name in ("missing.safetensors", "../outside.safetensors", str(outside)):
        assert "is not in ComfyUI's diffusion_models folders" in host.run(graph(name)).error


def test_another_text_encoder_or_a_bad_slot_is_named(host):
    assert "this model's text encoder" in host.run(workflows.sample_file("small.safetensors", 3584)).error
    assert "slots[0] is 10" in host.run(graph(references=[[2, 2]], slots=[10])).error


def test_an_old_host_is_told_to_update(host, machine, fresh_copy):
    machine(has_latent_format=False)
    assert "update ComfyUI" in host.run(graph(fresh_copy)).error


def test_where_kernels_cannot_launch_the_stock_loader_gets_the_verified_file(host, machine):
    # The least that a host without Qwen-Image-2.1 takes for a model.
    flux = {
        "double_blocks.0.img_attn.norm.key_norm.scale": (128,),
        "img_in.weight": (128, 64),
        "txt_in.weight": (128, 8),
    }
    save_file({key: torch.ones(shape) for key, shape in flux.items()}, host.models / "flux.safetensors")
    torch.save({}, host.models / "pickle.ckpt")
    machine(launch_problem="this GPU has 7.5")

    def load(name, **options):
        return host.run(
            {"model": graph(name, **options)["model"], "report": node("StandInDescribe", model=["model", 0], run=0)}
        )

    result = load("flux.safetensors")
    assert "model class: Flux" in result.log
    assert re.search(r"handed flux\.safetensors to ComfyUI's own loader.*this GPU has 7\.5", result.shown[0])
    assert "not the pinned file" in load("flux.safetensors", sha256="a" * 64).error
    assert "not a whole safetensors file" in load("pickle.ckpt").error


def test_where_the_stock_loader_fails_too_the_engine_runs(host, machine, fresh_copy):
    if "TextEncodeQwenImage21" in host.request("/object_info"):
        pytest.skip("this host's loader opens the file")
    machine(launch_problem="this GPU has 7.5")
    result = host.run(graph(fresh_copy))
    assert "ComfyUI's own loader, which cannot open" in result.shown[0]
    assert torch.equal(result.latent(), host.run(graph()).latent())
