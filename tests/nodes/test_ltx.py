"""A tiny audio-and-video LTX model through our loader, against ComfyUI's own."""

import json
import re
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from quickdit.engine.formats import PRECISIONS
from quickdit.engine.qwen_image21.benchmark.stock import as_kitchens
from quickdit.kernels.operations import operations_for
from quickdit.tests.support.comfyui import ComfyUI
from quickdit.tests.support.devices import DEVICE, needs_gpu
from quickdit.tests.support.fake_hub import sha256
from quickdit.tests.support.ltx_jobs import FLOAT, INT8, ltx_graph, save_ltx, with_lora, with_prompt_through
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.random_weights import quantized_by_kitchen
from quickdit.tests.support.workflows import node, through

pytestmark = pytest.mark.usefixtures("ltx_files")
ALL_CALLS = "112 of 112"  # 28 linears in each of two blocks and two steps
AUDIO = 8 * 20 * 16  # the last values of a flattened latent


def errors(result, expected):
    return [relative_error(result[part], expected[part]) for part in (slice(-AUDIO), slice(-AUDIO, None))]


def assert_within(bound, result, peer, expected, most=0.1):
    for ours, theirs in zip(errors(result, expected), errors(peer, expected), strict=True):
        assert 0 < ours <= bound * theirs < most


@pytest.mark.parametrize("name", [FLOAT, INT8])
def test_int8_errs_no_more_than_stock_int8_with_all_28_linears_a_block_on_our_kernels(comfyui, name):
    size = {"frames": 4, "side": 8}
    expected, peer = (comfyui.run(ltx_graph(file, stock=True, **size)).latent() for file in (FLOAT, INT8))
    result = comfyui.run(
        ltx_graph(name, attention="exact", sha256=sha256((comfyui.models / name).read_bytes()), **size)
    )
    assert_within(1.1, result.latent(), peer, expected)
    assert re.fullmatch(rf"QuickDiT ran {ALL_CALLS} int8 layer calls on \w+ \w+.", result.texts["sampler"])


@pytest.mark.slow
def test_a_long_clip_takes_8_bit_attention(comfyui):
    size = {"frames": 8, "side": 32}
    expected, peer = (comfyui.run(ltx_graph(file, stock=True, **size)).latent() for file in (FLOAT, INT8))
    result = comfyui.run(ltx_graph(INT8, **size))
    assert_within(1.35, result.latent(), peer, expected)
    assert re.search("4 of 24 attention calls .*; 20 were below min_tokens", result.texts["sampler"])


@pytest.mark.parametrize("strength", [0.7, 1.0])
def test_a_guide_that_keeps_attention_exact_is_named(comfyui, strength):
    graph = through(ltx_graph(), "QuickDiTAttention", min_tokens=16)
    graph = with_prompt_through(graph, "StandInLtxGuide", "conditioning", strength=strength)
    graph["latent"] = node("SetLatentNoiseMask", samples=["empty", 0], mask=["mask", 0])
    graph |= {"empty": ltx_graph()["latent"], "mask": node("SolidMask", value=1.0, width=4, height=4)}
    result = comfyui.run(graph)
    assert result.error is None
    assert ("when a guide has a mask or a strength other than 1" in result.texts["sampler"]) == (strength != 1)


def test_exact_is_stock_and_widens_an_int8_file(comfyui):
    expected, peer = (comfyui.run(ltx_graph(file, stock=True)).latent() for file in (FLOAT, INT8))
    assert torch.equal(comfyui.run(ltx_graph(precision="exact")).latent(), expected)
    assert_within(0.9, comfyui.run(ltx_graph(INT8, precision="exact")).latent(), peer, expected)


@pytest.mark.parametrize("name", [FLOAT, INT8])
def test_a_lora_and_offloading_work_as_on_stock(comfyui, name):
    expected, peer = (comfyui.run(with_lora(comfyui, ltx_graph(file, stock=True))).latent() for file in (FLOAT, INT8))
    plain = comfyui.run(ltx_graph(name)).latent()
    assert min(errors(plain, expected)) > 0.1
    assert_within(1.2, comfyui.run(with_lora(comfyui, ltx_graph(name))).latent(), peer, expected)
    offloaded = comfyui.run(through(with_lora(comfyui, ltx_graph(name)), "StandInOffload"))
    assert_within(1.2, offloaded.latent(), peer, expected)
    assert torch.equal(comfyui.run(through(ltx_graph(name), "StandInOffload")).latent(), plain)


def test_a_wrong_pin_is_refused_and_a_layer_that_the_file_keeps_in_float_is_named(comfyui):
    assert "is not the pinned file" in comfyui.run(ltx_graph(sha256="0" * 64)).error
    layer = "transformer_blocks.0.ff.net.2"
    mixed = {
        key: x for key, x in load_file(comfyui.models / INT8).items() if f"{layer}.bias" in key or layer not in key
    }
    mixed[f"model.diffusion_model.{layer}.weight"] = load_file(comfyui.models / FLOAT)[f"{layer}.weight"]
    result = comfyui.run(ltx_graph(save_ltx(comfyui, "ltx-mixed.safetensors", mixed)))
    assert f"because the file keeps them in full precision: {layer}" in result.warnings[0]
    assert relative_error(result.latent(), comfyui.run(ltx_graph(stock=True)).latent()) < 0.05


@pytest.mark.parametrize(
    "options",
    [{}, {"convrot": True, "convrot_groupsize": 64}, {"convrot": True, "full_precision_matrix_mult": True}],
    ids=["not rotated", "smaller groups", "full precision"],
)
def test_int8_layers_that_our_kernels_would_misread_run_as_on_stock(comfyui, request, options):
    tensors = load_file(comfyui.models / INT8)
    marker = list(json.dumps({"format": "int8_tensorwise"} | options).encode())
    tensors |= {key: torch.tensor(marker, dtype=torch.uint8) for key in tensors if key.endswith(".comfy_quant")}
    name = save_ltx(comfyui, f"ltx-{request.node.callspec.id}.safetensors", tensors)
    result = comfyui.run(ltx_graph(name, attention="exact"))
    assert relative_error(result.latent(), comfyui.run(ltx_graph(name, stock=True)).latent()) < 1e-3
    assert "layer calls" not in " ".join(result.shown)


def test_mlps_run_in_chunks_of_rows(comfyui):
    result = comfyui.run(through(ltx_graph(INT8), "StandInChunkRows", rows=20))
    # 48 video rows are three chunks, so two more calls of two linears, in two blocks and two steps.
    assert f"ran {(28 + 2 * 2) * 2 * 2} of" in result.texts["sampler"]
    assert relative_error(result.latent(), comfyui.run(ltx_graph(INT8)).latent()) < 1e-3


def test_a_dropped_model_frees_its_weights_at_once(comfyui):
    job = {"model": ltx_graph(INT8)["model"], "drop": node("StandInDropCopy", model=["model", 0])}
    assert re.search(r"(\d+) layers outlive", comfyui.run(job).log)[1] == "0"


@pytest.mark.parametrize("source, prefix", [(FLOAT, "diffusion_model."), (INT8, "transformer.")])
def test_any_key_prefix_gives_the_same_clip(comfyui, source, prefix):
    tensors = {
        prefix + k.removeprefix("model.diffusion_model."): x for k, x in load_file(comfyui.models / source).items()
    }
    markers = [key for key in tensors if key.endswith(".comfy_quant")]
    layers = {key.removesuffix(".comfy_quant"): json.loads(bytes(tensors.pop(key).tolist())) for key in markers}
    listed = {"_quantization_metadata": json.dumps({"layers": layers})} if layers else {}
    job = ltx_graph(save_ltx(comfyui, f"{prefix}safetensors", tensors, **listed))
    assert torch.equal(comfyui.run(job).latent(), comfyui.run(ltx_graph(source)).latent())


def test_a_missing_layer_is_named_and_an_fp8_file_gets_one_notice(comfyui):
    key, tensors = "transformer_blocks.1.attn1.to_v.weight", load_file(comfyui.models / FLOAT)
    job = ltx_graph(save_ltx(comfyui, "ltx-cut.safetensors", {k: x for k, x in tensors.items() if k != key}))
    assert f"{key} is missing" in comfyui.run(job).error
    fp8 = ltx_graph(
        save_ltx(comfyui, "ltx-fp8.safetensors", {k: x.to(torch.float8_e4m3fn) for k, x in tensors.items()})
    )
    notices = " ".join(comfyui.run(fp8).shown)
    assert "not int8" in notices
    assert "layer calls" not in notices


@needs_gpu
@pytest.mark.parametrize("arguments", [[], ["--disable-dynamic-vram", "--novram"]], ids=["default", "no VRAM"])
def test_in_bf16_on_a_gpu_with_comfyuis_ways_of_offloading(comfyui, tmp_path, arguments):
    size = {"frames": 8, "side": 32}
    expected = comfyui.run(with_lora(comfyui, ltx_graph(stock=True, **size))).latent()
    with ComfyUI(tmp_path, arguments) as other:
        for name in (FLOAT, INT8):
            (other.models / name).symlink_to(comfyui.models / name)
        peer = other.run(with_lora(other, ltx_graph(INT8, stock=True, **size))).latent()
        for name in (FLOAT, INT8):
            result = other.run(with_lora(other, ltx_graph(name, **size)))
            print(result.texts["sampler"], errors(result.latent(), expected), errors(peer, expected))
            assert_within(1.35, result.latent(), peer, expected)
            assert "on fused kernels" in result.texts["sampler"]
        for precision, bound in {
            "mxfp8": 5,
            "int4": 9,
            "int4-a4": 14,
            "nvfp4": 14,
        }.items():  # as their steps compare with INT8's
            result = other.run(with_lora(other, ltx_graph(precision=precision, **size)))
            print(result.texts["sampler"], errors(result.latent(), expected))
            assert_within(bound, result.latent(), peer, expected, most=0.5)


@pytest.mark.parametrize("precision", ["mxfp8", pytest.param("int4", marks=pytest.mark.slow), "int4-a4", "nvfp4"])
def test_the_other_precisions_take_every_linear_a_lora_and_offloading(comfyui, precision):
    """Their error is held against that of comfy-kitchen's weights in stock's nearest format, decoded to float."""
    if PRECISIONS[precision].runs_as(operations_for(DEVICE).tuning, False, "")[0].NAME == "int8":
        pytest.skip("this GPU runs it as int8")
    weights, job = load_file(comfyui.models / FLOAT), partial(ltx_graph, precision=precision)
    stored = quantized_by_kitchen(weights, precision)
    # Scales as bytes: under dynamic VRAM, 0.30 cannot open a file that has E8M0 tensors.
    stored |= {key: x.view(torch.uint8) for key, x in stored.items() if x.dtype == torch.float8_e8m0fnu}
    rounded = {
        k: as_kitchens(x.float(), PRECISIONS[precision]).dequantize()
        if k.replace("weight", "comfy_quant") in stored.keys() - {k}
        else x
        for k, x in weights.items()
    }
    decoded = save_ltx(comfyui, f"decoded-{precision}.safetensors", {k: x.contiguous() for k, x in rounded.items()})
    for change in (lambda _, graph: graph, with_lora):
        expected, peer = (
            comfyui.run(change(comfyui, ltx_graph(file, stock=True))).latent() for file in (FLOAT, decoded)
        )
        result = comfyui.run(change(comfyui, job()))
        assert_within(2, result.latent(), peer, expected, most=0.4)
        assert f"{ALL_CALLS} {precision} layer calls" in result.texts["sampler"]
    assert torch.equal(comfyui.run(through(job(), "StandInOffload")).latent(), comfyui.run(job()).latent())

    name, expected = (
        save_ltx(comfyui, f"ltx-{precision}.safetensors", stored),
        comfyui.run(ltx_graph(decoded, stock=True)),
    )
    own = comfyui.run(ltx_graph(name))
    assert own.error is None
    in_float = 0.012 if torch.cuda.is_available() else 1e-4  # on a GPU ComfyUI runs a quantized file in bf16
    assert re.search(
        f"{ALL_CALLS} int4(-a4)? layer calls" if "int4" in precision else f"{ALL_CALLS} {precision} l",
        own.texts["sampler"],
    )
    assert (
        relative_error(own.latent(), expected.latent())
        < {"mxfp8": 0.04, "int4": 0.02, "int4-a4": 0.12, "nvfp4": 0.1}[precision]
    )
    assert relative_error(comfyui.run(ltx_graph(name, precision="exact")).latent(), expected.latent()) < in_float
    again = comfyui.run(ltx_graph(name, precision="int8"))
    assert f"which precision {precision} reads. QuickDiT converts it to int8" in again.warnings[0]
    assert relative_error(again.latent(), expected.latent()) < 0.02


def test_an_nvfp4_file_needs_no_markers_even_where_comfyui_runs_its_layers(comfyui):
    marked = quantized_by_kitchen(load_file(comfyui.models / FLOAT), "nvfp4")
    unmarked = {key: x for key, x in marked.items() if not key.endswith("comfy_quant")}
    names = save_ltx(comfyui, "marked.safetensors", marked), save_ltx(comfyui, "unmarked.safetensors", unmarked)
    for precision in ("auto", "exact"):
        assert torch.equal(*(comfyui.run(ltx_graph(name, precision=precision)).latent() for name in names))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="under dynamic VRAM, 0.30 fails on integer weights before it asks us")
def test_saving_is_refused_in_a_format_that_comfyui_could_not_read_back(comfyui):
    save = node("ModelSave", model=["model", 0], filename_prefix="ltx")
    assert "saving this model" in comfyui.run({"model": ltx_graph(precision="int4")["model"], "save": save}).error


def test_a_few_int4_layers_in_an_int8_file_are_read_on_any_comfyui(comfyui):
    weights = load_file(comfyui.models / FLOAT)
    few = {key: weights.pop(key) for key in list(weights) if ".0.ff." in key}
    name = save_ltx(comfyui, "ltx-few.safetensors", quantized_by_kitchen(weights) | quantized_by_kitchen(few, "int4"))
    assert f"{ALL_CALLS} int8 layer calls" in comfyui.run(ltx_graph(name)).texts["sampler"]
    exact, expected = (comfyui.run(job).latent() for job in (ltx_graph(name, precision="exact"), ltx_graph(stock=True)))
    assert relative_error(exact, expected) < 0.05
