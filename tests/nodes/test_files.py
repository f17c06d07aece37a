"""Pins, wrong files, model folders and downloads, as a user of ComfyUI meets them."""

import os
import shutil
import time

import pytest
import torch
from safetensors.torch import save

from quickdit.tests.support.bad_files import bad_files
from quickdit.tests.support.comfyui import ComfyUI
from quickdit.tests.support.fake_hub import REPO, REVISION, folder_pin, sha256, write_catalog
from quickdit.tests.support.judge import describe
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.small_jobs import EDIT, graph, loading, on_machine, sampled_by_diffusers
from quickdit.tests.support.workflows import demo, node


def from_hub(model="custom", repo=REPO, file="", revision=REVISION, pin="", **options):
    inputs = {"repo": repo, "file": file, "revision": revision, "sha256": pin, "precision": "auto", "attention": "auto"}
    return graph(**options) | {"model": node("QuickDiTHubLoader", model=model, **inputs)}


def test_each_wrong_file_gets_its_own_message_and_is_kept(comfyui, checkpoint):
    for number, (content, message) in enumerate(bad_files(checkpoint.read_bytes())):
        (path := comfyui.models / f"bad{number}.safetensors").write_bytes(content)
        result = comfyui.run(loading(path.name))
        assert result.error.startswith(path.name)
        assert message in result.error
        assert not result.progress  # refused before any hashing
        assert path.read_bytes() == content


def test_a_name_outside_the_model_folders_is_refused(comfyui, checkpoint):
    outside = shutil.copy(checkpoint, comfyui.base / "models" / "outside.safetensors")
    for name in ("missing.safetensors", "../outside.safetensors", "..\\outside.safetensors", "..", "", str(outside)):
        assert "is not in ComfyUI's diffusion_models folders" in comfyui.run(graph(name)).error


def test_a_fine_tune_loads_and_shows_the_hash_to_pin(comfyui, checkpoint, fresh_copy):
    result, digest = comfyui.run(graph(fresh_copy)), sha256(checkpoint.read_bytes())
    assert result.texts["model"].endswith(f"is not in QuickDiT's catalog. SHA-256 to pin: {digest}")
    assert result.outputs["model"]["sha256"] == [digest]
    pinned = comfyui.run(graph(fresh_copy, sha256=digest))
    assert torch.equal(pinned.latent(), result.latent())
    assert "model" not in {name for name, *_ in pinned.progress}  # hashed once


def test_swapped_files_and_a_flipped_byte_are_told_by_hash(comfyui, comfyui_catalog, weights, tmp_path):
    base, turbo = save(weights), save(weights | {"proj_out.weight": -weights["proj_out.weight"]})
    published = {"diffusion_models/base.safetensors": base, "diffusion_models/turbo.safetensors": turbo}
    comfyui_catalog(write_catalog(tmp_path / "catalog.json", published))
    path = comfyui.models / "base.safetensors"

    def load(content, pin):
        path.write_bytes(content)
        os.utime(path, ns=(0, 0))  # so that neither size nor modification time ever changes
        return comfyui.run(loading(path.name, sha256=pin))

    assert f"is {REPO}/diffusion_models/base.safetensors at" in load(base, sha256(base)).texts["model"]
    error = load(turbo, sha256(base)).error
    assert f"its SHA-256 is {sha256(turbo)}, not {sha256(base)}" in error
    assert f"The file is {REPO}/diffusion_models/turbo.safetensors" in error
    assert "base.safetensors is not what its name says" in load(turbo, "").warnings[0]
    flipped = base[:-9] + bytes([base[-9] ^ 1]) + base[-8:]
    assert "has that size but other bytes" in load(flipped, sha256(base)).error
    assert "It may be damaged" in load(flipped, "").warnings[0]
    assert path.read_bytes() == flipped


def test_a_change_to_another_model_reloads_nothing(comfyui, fresh_copy):
    for name in (fresh_copy, "small.safetensors"):
        assert comfyui.run(graph(name)).error is None
    (comfyui.models / fresh_copy).unlink()
    assert "a model file is opened" not in comfyui.run(graph()).log


def test_an_old_comfyui_is_told_to_update_before_a_download(comfyui, machine):
    machine(has_latent_format=False)
    assert "update ComfyUI" in comfyui.run(from_hub("qwen_image_2.1_turbo_bf16", "", "", "")).error


def test_a_sharded_folder_by_a_shard_or_by_its_name(comfyui, sharded):
    expected, shard = comfyui.run(graph()).latent(), max(sharded.glob("*.safetensors")).name
    shutil.copytree(sharded.parent, comfyui.models / "diffusers")
    for name in (f"diffusers\\transformer\\{shard}", "diffusers/transformer/", "diffusers"):
        assert torch.equal(comfyui.run(graph(name, sha256=folder_pin(sharded))).latent(), expected)


def test_the_hub_loader_downloads_once_and_again_if_the_file_is_deleted(comfyui, comfyui_hub, checkpoint):
    expected, content = comfyui.run(graph()).latent(), checkpoint.read_bytes()
    comfyui_hub.reset()
    comfyui_hub.files["tuned.safetensors"] = content
    source, path = (
        {"file": "tuned.safetensors", "pin": sha256(content)},
        comfyui.models / REPO / sha256(content)[:12] / "tuned.safetensors",
    )
    result = comfyui.run(from_hub(**source))
    assert torch.equal(result.latent(), expected)
    assert ("model", len(content), len(content)) in result.progress
    assert path.relative_to(comfyui.models).as_posix() in str(comfyui.request("/object_info/QuickDiTLoader")).replace(
        "\\\\", "/"
    )

    comfyui_hub.requests.clear()
    assert "a model file is opened" not in comfyui.run(from_hub(**source, seed=1)).log
    assert torch.equal(comfyui.run(from_hub(**source, repo=f"https://huggingface.co/{REPO}")).latent(), expected)
    assert not comfyui_hub.requests
    path.unlink()
    assert torch.equal(comfyui.run(from_hub(**source)).latent(), expected)
    assert path.read_bytes() == content
    assert "hf_notarealtoken" not in comfyui.log()


@pytest.mark.parametrize("silent", [["HEAD"], ["GET"], []], ids=["no size", "no answer", "half of it"])
def test_cancel_ends_a_stalled_download_which_then_resumes(comfyui, comfyui_hub, weights, silent):
    """The stall lasts two minutes, and huggingface_hub's own timeout would end the job with an error."""
    content = save(weights | {"padding": torch.ones(6_000_000)}, {"case": str(silent)})
    comfyui_hub.reset()
    vars(comfyui_hub).update(files={"a/b.safetensors": content}, silent=silent, fault="stall")
    job, folder = from_hub(file="a/b.safetensors", pin=sha256(content)), comfyui.models / REPO / sha256(content)[:12]

    def stalled():
        assert comfyui_hub.stalled.wait(120)
        while not silent and not any(part.stat().st_size for part in folder.rglob("*.part")):
            time.sleep(0.05)

    with comfyui.cancelling(stalled):
        result = comfyui.run(job)
    assert result.interrupted and "Trying to resume" not in result.log
    assert result.texts["model"] == "The download was cancelled. Run it again, and it resumes where it stopped."
    assert all(any(parent.iterdir()) for parent in folder.parents[:2] if parent.exists())
    kept = sum(part.stat().st_size for part in folder.rglob("*.part"))
    assert folder.exists() == bool(kept) == (not silent)

    vars(comfyui_hub).update(silent=[], fault=None, requests=[])
    assert "Downloading" not in comfyui.run(job).texts["model"]
    assert (folder / "a" / "b.safetensors").read_bytes() == content
    assert (f"bytes={kept}-" if kept else None) in [
        request[2] for request in comfyui_hub.requests if request[0] == "GET"
    ]


def test_the_hub_loader_takes_a_catalog_entry_that_is_already_there(
    comfyui, comfyui_hub, comfyui_catalog, checkpoint, tmp_path
):
    name, path = "qwen_image_2.1_bf16", tmp_path / "catalog.json"
    write_catalog(path, {f"diffusion_models/{name}.safetensors": checkpoint.read_bytes()})
    comfyui_catalog(path)
    comfyui_hub.reset()
    (former_folder := comfyui.base / "models" / "unet").mkdir(exist_ok=True)
    shutil.copy(checkpoint, former_folder / f"{name}.safetensors")
    result = comfyui.run(from_hub(name, "", "", ""))
    (former_folder / f"{name}.safetensors").unlink()  # other tests need it to be absent
    assert torch.equal(result.latent(), comfyui.run(graph()).latent())
    assert not comfyui_hub.requests


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"file": "../../../custom_nodes/a.safetensors"}, "file must be a path inside the repo"),
        ({"file": "config.json"}, "config.json is not a diffusion model"),
        ({"model": "qwen_image_2.1_bf16"}, "Set model to 'custom'"),
    ],
)
def test_the_hub_loader_refuses_before_any_request(comfyui, comfyui_hub, fields, message):
    comfyui_hub.reset()
    assert message in comfyui.run(from_hub(pin="0" * 64, **fields)).error
    assert not comfyui_hub.requests


@pytest.fixture(scope="module")
def bare(comfyui_path, checkpoint, tmp_path_factory):
    """A ComfyUI with no Triton, CUDA or network, and no stand-ins for its Qwen-Image-2.1 classes."""
    folder = tmp_path_factory.mktemp("bare")
    (folder / "triton.py").write_text("raise ModuleNotFoundError('No module named triton', name='triton')")
    (elsewhere := folder / "another drive").mkdir()
    shutil.copy(checkpoint, elsewhere / "far.safetensors")
    (folder / "paths.yaml").write_text(f"mine:\n  diffusion_models: {elsewhere}\n")
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "PLAIN_COMFYUI": "1"}
    with ComfyUI(folder / "base", ["--cpu", "--extra-model-paths-config", folder / "paths.yaml"], environment) as bare:
        yield bare


def test_without_triton_cuda_or_network_every_node_registers_and_models_elsewhere_load(bare, checkpoint):
    assert {"QuickDiTLoader", "QuickDiTHubLoader", "QuickDiTDemo"} <= bare.request("/object_info").keys()
    (bare.models / "link.safetensors").symlink_to(checkpoint)
    (bare.models / "linked folder").symlink_to(bare.base.with_name("another drive"), target_is_directory=True)
    names = ("far.safetensors", "link.safetensors", "linked folder/far.safetensors")
    first, *others = (bare.run(graph(name, sha256=sha256(checkpoint.read_bytes()))).latent() for name in names)
    assert all(torch.equal(other, first) for other in others)
    assert "HF_HUB_OFFLINE is set" in bare.run(from_hub("qwen_image_2.1_bf16", "", "", "")).error


def test_a_comfyui_without_qwen_image_21_draws_the_demo_and_samples_as_diffusers_does(bare, oracle):
    assert bare.run(on_machine(has_latent_format=False)).error is None
    drawn = bare.run(demo("a green cross on a black background"))
    assert bare.run(on_machine()).error is None
    assert describe(drawn.pictures()[0]) == ("green", "cross", "black")
    # The demo would not show a wrong schedule, or references out of their slots.
    result = bare.run(graph("far.safetensors", precision="exact", **EDIT))
    assert relative_error(result.latent(), sampled_by_diffusers(oracle, **EDIT)) < 1e-3
