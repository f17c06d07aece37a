"""The precision `comfyui`: our pin, and ComfyUI's own loader."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from quickdit.tests.support.fake_hub import REPO, REVISION, sha256
from quickdit.tests.support.ltx_jobs import FLOAT, INT8, ltx_graph
from quickdit.tests.support.small_jobs import graph, loading
from quickdit.tests.support.workflows import node, through

pytestmark = pytest.mark.usefixtures("ltx_files")


def from_hub(file, pin):
    inputs = {"repo": REPO, "file": file, "revision": REVISION, "sha256": pin}
    return {"model": node("QuickDiTHubLoader", model="custom", precision="comfyui", attention="auto", **inputs)}


@pytest.fixture
def without_kernels(comfyui):
    assert comfyui.run({"forbid": node("StandInForbidKernels", forbidden=True)}).error is None
    yield
    assert comfyui.run({"forbid": node("StandInForbidKernels", forbidden=False)}).error is None


def test_it_is_the_last_choice_of_the_two_loaders_only(comfyui):
    nodes = comfyui.request("/object_info")
    demo, loader, hub_loader = (
        nodes[name]["input"]["required"]["precision"][1]["options"]
        for name in ("QuickDiTDemo", "QuickDiTLoader", "QuickDiTHubLoader")
    )
    assert "comfyui" not in demo
    assert loader == hub_loader == [*demo, "comfyui"]


@pytest.mark.parametrize("source", [FLOAT, INT8])
def test_it_gives_the_bits_of_load_diffusion_model_and_the_hash_with_no_kernel_of_ours(
    comfyui, without_kernels, source
):
    name = shutil.copy(comfyui.models / source, comfyui.models / f"uncached-{source}").name
    digest, result = sha256((comfyui.models / name).read_bytes()), comfyui.run(ltx_graph(name, precision="comfyui"))
    assert torch.equal(result.latent(), comfyui.run(ltx_graph(name, stock=True)).latent())
    assert result.texts["model"].endswith(f"SHA-256 to pin: {digest}")
    assert result.outputs["model"]["sha256"] == [digest]
    assert not result.warnings
    assert "is not the pinned file" in comfyui.run(ltx_graph(name, precision="comfyui", sha256="0" * 64)).error
    assert "the kernels were touched" in comfyui.run(ltx_graph(name)).error


def test_it_opens_a_model_that_quickdit_does_not_know(comfyui):
    flux = {
        "double_blocks.0.img_attn.norm.key_norm.scale": (128,),
        "img_in.weight": (128, 64),
        "txt_in.weight": (128, 8),
    }
    save_file({key: torch.ones(shape) for key, shape in flux.items()}, path := comfyui.models / "unknown.SFT")
    result = comfyui.run(loading(path.name, precision="comfyui", sha256=sha256(path.read_bytes())))
    assert "model class: Flux" in result.log
    assert "as pinned" in result.texts["model"]


@pytest.mark.parametrize("precision", ["comfyui", "auto"])
def test_a_second_copy_is_held_to_the_pin(comfyui, machine, precision):
    machine(launch_problem="this GPU has 7.5")  # so that auto hands the file over too
    path = shutil.copy(comfyui.models / FLOAT, comfyui.models / f"twice-{precision}.safetensors")
    job = ltx_graph(path.name, precision=precision, sha256=sha256(path.read_bytes()))
    copied = comfyui.run(through(job, "StandInSecondCopy", path=str(path), replacement="")).latent()
    assert torch.equal(copied, comfyui.run(ltx_graph(stock=True)).latent())
    swapped = through(job, "StandInSecondCopy", path=str(path), replacement=str(comfyui.models / INT8))
    assert "is not the pinned file" in comfyui.run(swapped).error


def test_what_comfyui_cannot_or_must_not_open_is_named(comfyui, sharded):
    def error_of(name):
        return comfyui.run(loading(name, precision="comfyui")).error

    for name in ("weights.ckpt", "pickle.safetensors"):
        torch.save({"a": torch.ones(1)}, comfyui.models / name)
    (comfyui.models / "short.safetensors").write_bytes((comfyui.models / FLOAT).read_bytes()[:-9])
    save_file({"a": torch.ones(1)}, comfyui.models / "no model.safetensors")
    shutil.copytree(sharded, comfyui.models / "shards")
    assert "weights.ckpt is not named .safetensors" in error_of("weights.ckpt")
    assert "pickle.safetensors is a pickle" in error_of("pickle.safetensors")
    assert "short.safetensors is cut short" in error_of("short.safetensors")
    assert "ComfyUI's own loader cannot open no model.safetensors" in error_of("no model.safetensors")
    for name in ("shards", f"shards/{min(sharded.glob('*.safetensors')).name}"):
        assert "opens only a single file" in error_of(name)


def test_the_hub_loader_downloads_a_single_file_and_refuses_shards_before_any_request(comfyui, comfyui_hub):
    comfyui_hub.reset()
    assert "opens only a single file" in comfyui.run(graph() | from_hub("a-00001-of-00002.safetensors", "0" * 64)).error
    assert not comfyui_hub.requests
    content = comfyui_hub.files["video.safetensors"] = (comfyui.models / FLOAT).read_bytes()
    result = comfyui.run(ltx_graph() | from_hub("video.safetensors", sha256(content)))
    assert torch.equal(result.latent(), comfyui.run(ltx_graph(stock=True)).latent())


def test_8bit_attention_gets_a_warning_whose_advice_works(comfyui):
    job, expected = ltx_graph(precision="comfyui", attention="8bit"), comfyui.run(ltx_graph(stock=True)).latent()
    result = comfyui.run(job)
    assert ["add a QuickDiT Attention node" in text for text in result.warnings] == [True]
    assert torch.equal(result.latent(), expected)
    assert not torch.equal(comfyui.run(through(job, "QuickDiTAttention", min_tokens=1)).latent(), expected)


def test_the_report_says_that_comfyui_ran_the_model(comfyui):
    assert comfyui.run(graph()).error is None
    report = node("QuickDiTReport", model=["model", 0], after=["sampler", 0])
    text = comfyui.run(ltx_graph(precision="comfyui") | {"report": report}).outputs["report"]["text"][0]
    assert sha256((comfyui.models / FLOAT).read_bytes()) in text
    assert "Precision comfyui, attention as ComfyUI chooses" in text
    last_job = text.split("\nMachine")[0]
    assert FLOAT in last_job and "ComfyUI's own loader" in last_job
    assert "Qwen" not in last_job
