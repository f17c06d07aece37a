import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import save_file

from quickdit.tests.support import workflows
from quickdit.tests.support.comfyui import ComfyUI
from quickdit.tests.support.devices import DEVICE, needs_gpu
from quickdit.tests.support.judge import describe
from quickdit.tests.support.workflows import node, through


@pytest.mark.parametrize("precision, cfg", [("auto", 1.0), ("exact", 2.0)])
def test_stock_nodes_save_the_picture(comfyui, precision, cfg):
    result = comfyui.run(workflows.demo("a green cross on a black background", precision, cfg=cfg))
    assert describe(result.pictures()[0]) == ("green", "cross", "black")
    assert ("sampler", 12, 12) in result.progress
    assert ("fused kernels" if DEVICE.type == "cuda" else "PyTorch operations") in comfyui.log()


@pytest.mark.parametrize("width, height", [(64, 64), (256, 256), (1001, 613), (40, 50)])
def test_stock_nodes_edit_a_picture_of_any_size(comfyui, width, height):
    picture = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(picture).circle((width / 2, height / 2), 0.28 * min(width, height), (25, 75, 240))
    picture.save(comfyui.base / "input" / "circle.png")
    graph = workflows.demo("make it yellow")
    graph |= {
        "text": graph["positive"],
        "picture": node("LoadImage", image="circle.png"),
        "encode": node("VAEEncode", pixels=["picture", 0], vae=["model", 2]),
        "positive": node("ReferenceLatent", conditioning=["text", 0], latent=["encode", 0]),
    }
    result = comfyui.run(graph)
    assert describe(result.pictures()[0]) == ("yellow", "circle", "white")
    assert (f"this {width} x {height} picture to 64 x 64" in result.texts.get("encode", "")) == (width != 64)


def test_tiled_decoding_gives_the_same_picture(comfyui):
    graph, tiles = workflows.demo("a red cross", steps=2), {"tile_size": 64, "overlap": 0}
    tiled = node("VAEDecodeTiled", **graph["decode"]["inputs"], **tiles, temporal_size=8, temporal_overlap=4)
    assert (comfyui.run(graph | {"decode": tiled}).pictures()[0] == comfyui.run(graph).pictures()[0]).all()


def test_a_node_that_needs_more_of_its_clip_or_vae_is_told_that_the_demo_cannot(comfyui):
    graph = workflows.demo("a red cross", steps=1)
    save_file({"diffusion_model.img_in.diff": torch.ones(256, 64)}, comfyui.base / "models/loras/demo.safetensors")
    strengths = {"strength_model": 1.0, "strength_clip": 1.0}
    lora = node("LoraLoader", model=["model", 0], clip=["model", 1], lora_name="demo.safetensors", **strengths)
    for between in (lora, node("CLIPSetLastLayer", clip=["model", 1], stop_at_clip_layer=-1)):
        prompt = node("CLIPTextEncode", clip=["between", int(between is lora)], text="")
        assert "The demo's CLIP cannot" in comfyui.run(graph | {"between": between, "positive": prompt}).error
    assert (
        "The demo's VAE cannot"
        in comfyui.run(graph | {"save": node("VAESave", vae=["model", 2], filename_prefix="vae")}).error
    )


@pytest.mark.parametrize("kind", ["EasyCache", "LazyCache"])
def test_a_step_cache_gets_a_warning(comfyui, kind):
    options = {"reuse_threshold": 0.2, "start_percent": 0.15, "end_percent": 0.95, "verbose": False}
    assert "cannot skip steps" in comfyui.run(through(workflows.demo("a red cross"), kind, **options)).texts["sampler"]


def test_unknown_words_and_other_sizes_are_shown_on_the_nodes(comfyui):
    shown = " ".join(comfyui.run(workflows.demo("a red dragon", side=32, steps=1)).shown)
    assert "cannot draw: dragon" in shown
    assert "trained at 64 x 64 only, and this is 32 x 32" in shown


@needs_gpu
@pytest.mark.parametrize("has_compiler", [True, False])
def test_a_gpu_comfyui_with_default_settings_draws_with_or_without_a_c_compiler(tmp_path, has_compiler):
    environment = {} if has_compiler else {"CC": "/bin/false", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    with ComfyUI(tmp_path, environment=environment) as comfyui:
        result = comfyui.run(workflows.demo("an orange square on a grey background"))
    assert describe(result.pictures()[0]) == ("orange", "square", "grey")
    assert "fused kernels on" in result.log and not result.warnings
