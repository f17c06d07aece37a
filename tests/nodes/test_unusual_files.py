"""Files that are odd, unfinished or changing, on both routes and under the precision `comfyui`."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from quickdit.tests.support.bad_files import with_zeros
from quickdit.tests.support.ltx_jobs import FLOAT, ltx_graph, save_ltx
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.small_jobs import graph
from quickdit.tests.support.workflows import node, through

pytestmark = pytest.mark.usefixtures("ltx_files")
HINT = "transformer_blocks.0.{}.comfy_attention.config"


@pytest.fixture
def ltx(comfyui):
    return load_file(comfyui.models / FLOAT)


def text(content):
    return torch.tensor(list(content.encode()), dtype=torch.uint8)


def in_scaled_fp8(weights, scale_name="weight_scale", by_rows=False):
    """The file, and the float weights that it stands for."""
    stored, decoded = dict(weights), dict(weights)
    for key, x in weights.items():
        if key.startswith("transformer_blocks.") and key.endswith(".weight") and x.ndim == 2:
            scale = (x.float().abs().amax(1) if by_rows else x.float().abs().max()) / 448
            stored[key] = (x.float() / scale.view(-1, 1)).to(torch.float8_e4m3fn)
            stored[key.removesuffix("weight") + scale_name] = scale
            decoded[key] = stored[key].float() * scale.view(-1, 1)
    return stored, decoded


def test_ltx_applies_fp8_scales_that_have_no_markers(comfyui, ltx, machine):
    stored, decoded = in_scaled_fp8(ltx)
    name = save_ltx(comfyui, "fp8-unmarked.safetensors", stored)
    expected = comfyui.run(ltx_graph(save_ltx(comfyui, "fp8-decoded.safetensors", decoded), stock=True)).latent()
    for precision, bound in {"auto": 0.06, "exact": 0.012}.items():
        assert relative_error(comfyui.run(ltx_graph(name, precision=precision)).latent(), expected) < bound
    assert "ignores such scales" in comfyui.run(ltx_graph(name, precision="comfyui")).warnings[0]
    machine(launch_problem="this GPU has 7.5")  # where `auto` would hand any other file to ComfyUI's loader
    assert relative_error(comfyui.run(ltx_graph(name, attention="exact")).latent(), expected) < 0.06


def test_an_old_scaled_fp8_file_runs_as_on_stock_with_no_warning_of_its_scales(comfyui, ltx):
    stored = in_scaled_fp8(ltx, "scale_weight")[0] | {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}
    name = save_ltx(comfyui, "fp8-old.safetensors", stored)
    expected = comfyui.run(ltx_graph(name, stock=True)).latent()
    for precision in ("auto", "comfyui"):
        result = comfyui.run(ltx_graph(name, precision=precision, attention="exact"))
        assert torch.equal(result.latent(), expected)
        assert "scales" not in " ".join(result.warnings)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_ltx_runs_the_weights_that_stock_runs_and_not_their_ema_copy(comfyui, ltx, prefix):
    both = {prefix + key: x for key, x in ltx.items()} | {f"ema.{key}": x / 2 for key, x in ltx.items()}
    name = save_ltx(comfyui, f"with-ema.{prefix}safetensors", both)
    expected = comfyui.run(ltx_graph(name, stock=True)).latent()
    assert torch.equal(comfyui.run(ltx_graph(name, precision="exact")).latent(), expected)


@pytest.mark.parametrize("precision", ["auto", "exact", "comfyui"])
def test_an_unfinished_ltx_and_one_that_lacks_a_block_are_refused(comfyui, ltx, precision):
    whole, path = (comfyui.models / FLOAT).read_bytes(), comfyui.models / f"unfinished-{precision}.safetensors"
    path.write_bytes(with_zeros(whole, len(whole) // 2))
    assert "did not finish" in comfyui.run(ltx_graph(path.name, precision=precision)).error
    short = {key: x for key, x in ltx.items() if not key.startswith("transformer_blocks.1.")}
    name = save_ltx(comfyui, f"one-block-{precision}.safetensors", short)
    assert "holds only 1 of the 2 blocks" in comfyui.run(ltx_graph(name, precision=precision)).error


def test_attention_hints_bring_no_warning_and_a_damaged_one_is_named(comfyui, weights, ltx):
    hint = text(json.dumps({"attention": "comfy_kitchen_int8"}))
    save_file(weights | {HINT.format("attn"): hint}, path := comfyui.models / "hinted.safetensors")
    result = comfyui.run(graph(path.name, attention="8bit"))
    assert not result.warnings
    assert torch.equal(result.latent(), comfyui.run(graph(attention="8bit")).latent())
    name = save_ltx(comfyui, "badly-hinted.safetensors", ltx | {HINT.format("attn1"): hint[:9]})
    assert f"attention hint {HINT.format('attn1')} is damaged" in comfyui.run(ltx_graph(name)).error


def test_macos_sidecars_are_not_offered(comfyui):
    (comfyui.models / "._small.safetensors").write_bytes(b"\0\5\x16\7" + bytes(4092))
    offered = str(comfyui.request("/object_info/QuickDiTLoader"))
    assert "small.safetensors" in offered
    assert "._small" not in offered


def changed_copy(comfyui, source, name):
    with safe_open(comfyui.models / source, "pt") as file:
        tensors = {key: -x if key == "proj_out.weight" else x for key, x in load_file(comfyui.models / source).items()}
        save_file(tensors, comfyui.models / name, file.metadata())
    return comfyui.models / name


@pytest.mark.parametrize(
    "source, job_on",
    [
        pytest.param("small.safetensors", partial(graph, precision="exact"), id="Qwen"),
        pytest.param(FLOAT, ltx_graph, id="LTX", marks=pytest.mark.slow),
    ],
)
def test_two_loaders_of_a_file_that_is_replaced_between_them_both_take_the_new_one(comfyui, source, job_on):
    path = shutil.copy(comfyui.models / source, comfyui.models / f"replaced-{source}")
    new, job = changed_copy(comfyui, source, f"new-{source}"), job_on(path.name)
    first = through(job, "StandInReplaceFile", path=str(path), replacement=str(new), in_place=False)
    second = {
        "later": node("StandInTextAfter", text="", after=["sampler", 0]),
        "second": node("QuickDiTLoader", **job["model"]["inputs"] | {"sha256": ["later", 0]}),
        "report": node("StandInDescribe", model=["second", 0], run=0),
    }
    old, later = comfyui.run(first | second).latent(), comfyui.run(job).latent()
    assert torch.equal(later, comfyui.run(job_on(new.name)).latent())
    assert torch.equal(old, comfyui.run(job_on(source)).latent())


@pytest.mark.parametrize("precision", [pytest.param("auto", marks=pytest.mark.slow), "comfyui"])
def test_ltx_stops_if_its_file_is_overwritten_while_it_samples(comfyui, precision):
    path = shutil.copy(comfyui.models / FLOAT, comfyui.models / f"overwritten-{precision}.safetensors")
    new, job = changed_copy(comfyui, FLOAT, f"new-{precision}.safetensors"), ltx_graph(path.name, precision=precision)
    overwriting = through(job, "StandInReplaceFile", path=str(path), replacement=str(new), in_place=True)
    assert "changed on disk while it was in use" in comfyui.run(overwriting).error
    assert torch.equal(comfyui.run(job).latent(), comfyui.run(ltx_graph(new.name, precision=precision)).latent())


@pytest.mark.parametrize("scale_name, by_rows", [("scale_weight", False), ("weight_scale", True)])
def test_ltx_applies_unmarked_fp8_scales_of_the_old_name_or_for_each_row(comfyui, ltx, scale_name, by_rows):
    stored, decoded = in_scaled_fp8(ltx, scale_name, by_rows)
    name = save_ltx(comfyui, f"fp8-{scale_name}.safetensors", stored)
    expected = comfyui.run(ltx_graph(save_ltx(comfyui, f"decoded-{name}", decoded), stock=True)).latent()
    for precision, bound in {"auto": 0.06, "exact": 0.012}.items():
        assert relative_error(comfyui.run(ltx_graph(name, precision=precision)).latent(), expected) < bound


def test_ltx_ignores_bytes_after_its_last_tensor(comfyui):
    (path := comfyui.models / "longer.safetensors").write_bytes((comfyui.models / FLOAT).read_bytes() + b"signed")
    assert torch.equal(comfyui.run(ltx_graph(path.name)).latent(), comfyui.run(ltx_graph()).latent())
