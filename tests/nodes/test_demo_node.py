import pytest
from PIL import Image, ImageDraw

from quickdit.tests.support import workflows
from quickdit.tests.support.comfyui import ComfyUI
from quickdit.tests.support.devices import DEVICE, needs_gpu
from quickdit.tests.support.judge import describe
from quickdit.tests.support.workflows import node


@pytest.mark.parametrize("precision, cfg", [("auto", 1.0), ("exact", 2.0)])
def test_stock_nodes_save_the_picture(comfyui, precision, cfg):
    result = comfyui.run(workflows.demo("a green cross on a black background", precision, cfg=cfg))
    assert describe(result.pictures()[0]) == ("green", "cross", "black")
    assert ("sampler", 12, 12) in result.progress
    assert ("fused kernels" if DEVICE.type == "cuda" else "PyTorch operations") in comfyui.log()


def test_stock_nodes_edit_a_picture(comfyui):
    picture = Image.new("RGB", (64, 64), "white")
    ImageDraw.Draw(picture).ellipse((14, 14, 50, 50), (25, 75, 240))
    picture.save(comfyui.base / "input" / "circle.png")
    graph = workflows.demo("make it yellow")
    graph |= {
        "text": graph["positive"],
        "picture": node("LoadImage", image="circle.png"),
        "encode": node("VAEEncode", pixels=["picture", 0], vae=["model", 2]),
        "positive": node("ReferenceLatent", conditioning=["text", 0], latent=["encode", 0]),
    }
    assert describe(comfyui.run(graph).pictures()[0]) == ("yellow", "circle", "white")


def test_unknown_words_and_other_sizes_are_shown_on_the_nodes(comfyui):
    shown = " ".join(comfyui.run(workflows.demo("a red dragon", side=32, steps=1)).shown)
    assert "ignores: dragon" in shown
    assert "trained at 64 x 64 only, and this is 32 x 32" in shown


@needs_gpu
@pytest.mark.parametrize("has_compiler", [True, False])
def test_a_gpu_comfyui_with_default_settings_draws_with_or_without_a_c_compiler(tmp_path, has_compiler):
    environment = {} if has_compiler else {"CC": "/bin/false", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    with ComfyUI(tmp_path, environment=environment) as comfyui:
        result = comfyui.run(workflows.demo("an orange square on a grey background"))
    assert describe(result.pictures()[0]) == ("orange", "square", "grey")
    assert "fused kernels on" in result.log and not result.warnings
