"""What `convert` writes of each family, in ComfyUI's own loaders and in ours."""

import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from quickdit.cli import main
from quickdit.engine.families import family_of, open_model_file
from quickdit.engine.files.model_files import find_files
from quickdit.engine.formats import PRECISIONS
from quickdit.engine.layer_plan import plan_layers
from quickdit.kernels.operations import operations_for
from quickdit.tests.support.devices import DEVICE
from quickdit.tests.support.family_jobs import (
    TINY,
    block_linears,
    family_graph,
    float_file,
    save_model,
    weights_of,
)
from quickdit.tests.support.gguf_files import as_in_cpp, write_gguf
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.quantized_sources import SOURCES, prefixed, source_file
from quickdit.tests.support.workflows import node

ONE_EACH = ["ltx-2.5", "h3", "z-image", "wan", "krea-2", "flux-2", "qwen-image"]


def converted(comfyui, name, precision="int8"):
    path = comfyui.models / f"{name}-as-{precision}.safetensors"
    if not path.exists():
        assert main(["convert", str(comfyui.models / name), str(path), "--precision", precision]) == 0
    return path.name


def ours(comfyui, family, name, precision="auto"):
    return comfyui.run(family_graph(family, name, precision=precision, attention="exact"))


def stock(comfyui, family, name):
    result = comfyui.run(family_graph(family, name, stock=True))
    assert not [line for line in result.log.splitlines() if "unet missing" in line or "unet unexpected" in line]
    return result.latent()


def skip_unless_it_runs(precision):
    if precision != PRECISIONS[precision].runs_as(operations_for(DEVICE).tuning, True, "")[0].NAME:
        pytest.skip("this GPU runs it as another precision")


@pytest.mark.parametrize("family", [pytest.param(x, marks=[] if x == "wan" else pytest.mark.slow) for x in TINY])
def test_an_int8_file_runs_on_stock_and_is_what_our_loader_makes(comfyui, family):
    name = converted(comfyui, source := float_file(comfyui, family))
    expected, again = ours(comfyui, family, source).latent(), ours(comfyui, family, name)
    assert relative_error(stock(comfyui, family, name), expected) < 0.03
    assert relative_error(again.latent(), expected) <= (0 if DEVICE.type == "cpu" else 0.03)  # a GPU rounds otherwise
    assert list(again.warnings) == [again.texts["sampler"]]
    with open_model_file(find_files(comfyui.models / name)) as checkpoint:
        assert not plan_layers(checkpoint, family_of(checkpoint), PRECISIONS["int8"], by_name=False)


@pytest.mark.parametrize("precision, bound", [("mxfp8", 0.1), ("nvfp4", 0.3)])
@pytest.mark.parametrize("family", ONE_EACH)
@pytest.mark.slow
def test_the_other_formats_run_on_stock_and_hold_the_same_weights_for_us(comfyui, family, precision, bound):
    name = converted(comfyui, source := float_file(comfyui, family), precision)
    theirs = stock(comfyui, family, name)
    assert relative_error(theirs, stock(comfyui, family, source)) < bound
    assert relative_error(ours(comfyui, family, name, "exact").latent(), theirs) < bound / 3


@pytest.mark.parametrize("family, precision", [*((x, "int4") for x in ONE_EACH), ("wan", "mxfp8")])
@pytest.mark.slow
def test_auto_takes_the_codes_that_the_precision_would_make(comfyui, family, precision):
    """ComfyUI 0.30 has no W4A8. Other tests hold that format against comfy-kitchen."""
    skip_unless_it_runs(precision)
    name = converted(comfyui, source := float_file(comfyui, family), precision)
    result, expected = ours(comfyui, family, name), ours(comfyui, family, source, precision).latent()
    assert relative_error(result.latent(), expected) <= (0 if DEVICE.type == "cpu" else 0.05)
    assert "converts it" not in result.log


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.slow
def test_stock_gets_from_a_quantized_source_what_our_loader_does(comfyui, kind):
    family, source = "flux-1", source_file(comfyui, kind)
    name, expected = converted(comfyui, source), ours(comfyui, family, source, "int8").latent()
    assert relative_error(stock(comfyui, family, name), expected) < 0.03
    assert relative_error(ours(comfyui, family, name).latent(), expected) < 0.03
    file = load_file(comfyui.models / name)
    assert sum(x.dtype == torch.int8 for x in file.values()) >= len(block_linears(family, weights_of(comfyui, family)))


@pytest.mark.slow
def test_load_checkpoint_opens_an_all_in_one_file(comfyui):
    weights = weights_of(comfyui, family := "ltx-2.3")
    parts = {f"{part}.conv.weight": torch.randn(3, 5) for part in ("vae", "audio_vae", "vocoder")}
    name = converted(comfyui, save_model(comfyui, family, "all-in-one.safetensors", prefixed(weights) | parts))
    (folder := comfyui.base / "models" / "checkpoints").mkdir(exist_ok=True)
    shutil.copy(comfyui.models / name, folder)
    result = comfyui.run(family_graph(family, name) | {"model": node("CheckpointLoaderSimple", ckpt_name=name)})
    assert torch.equal(result.latent(), stock(comfyui, family, converted(comfyui, float_file(comfyui, family))))
    assert "not a checkpoint file" not in result.log


@pytest.mark.parametrize("family", ["ltx-2.3", "wan", "z-image"])
@pytest.mark.slow
def test_stock_gets_from_a_gguf_file_the_weights_that_the_package_decodes(comfyui, family):
    with safe_open(comfyui.models / float_file(comfyui, family), "pt") as file:
        metadata, source = file.metadata(), f"to-convert-{family}.gguf"
    decoded = write_gguf(comfyui.models / source, weights_of(comfyui, family), "Q4_K", metadata, as_in_cpp)
    expected = stock(comfyui, family, save_model(comfyui, family, f"{source}.safetensors", decoded))
    result = stock(comfyui, family, converted(comfyui, source))
    assert relative_error(result, expected) < 0.03
    assert relative_error(result, ours(comfyui, family, source).latent()) < 0.03


@pytest.mark.slow
def test_stock_runs_h3s_modulation_under_the_finer_rotation(comfyui):
    name = converted(comfyui, source := float_file(comfyui, family := "h3-uneven"), "nvfp4")
    weights, file = weights_of(comfyui, family), load_file(comfyui.models / name)
    modulation = {key: x for key, x in file.items() if key.startswith("blocks.") and ".adaln_proj." in key}
    assert modulation["blocks.0.adaln_proj.linear.weight"].dtype == torch.int8
    only_that = save_model(comfyui, family, "h3-int8-modulation.safetensors", weights | modulation)
    assert relative_error(stock(comfyui, family, only_that), stock(comfyui, family, source)) < 0.03
