"""A tiny model of each family through our loader, against ComfyUI's own."""

from functools import partial

import pytest
import torch

from quickdit.engine.formats import PRECISIONS
from quickdit.kernels.operations import operations_for
from quickdit.tests.support.comfyui import ComfyUI
from quickdit.tests.support.devices import DEVICE, needs_gpu
from quickdit.tests.support.fake_hub import sha256
from quickdit.tests.support.family_jobs import (
    STEPS,
    TINY,
    block_linears,
    family_graph,
    float_file,
    int8_file,
    lora_file,
    on_stock,
    quantized,
    quantized_layers,
    rounded,
    save_model,
    weights_of,
    with_lora,
)
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.quantized_sources import source_file
from quickdit.tests.support.workflows import through

ONE_EACH = ["ltx-2.5", "h3", "z-image", "wan", "krea-2", "flux-1", "qwen-image"]
FOUR_BIT = ["int4", "int4-a4", "nvfp4"]
# The peer rounds only its weights. We round activations too, and the weights again with dither, which has twice the
# variance. So 2 is to be expected.
AFTER_MERGING = 2.5


def families(names, quick=()):
    rows = [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]
    return pytest.mark.parametrize("family", rows)


def error_ratio(comfyui, family, result, peer=None, lora=None):
    """Our error over that of stock with the file `peer`. Both are taken from stock with the float file."""
    expected = on_stock(comfyui, family, float_file(comfyui, family), lora)
    theirs = relative_error(on_stock(comfyui, family, peer or int8_file(comfyui, family), lora), expected)
    ours = relative_error(result.latent(), expected)
    print(f"{family}: {ours:.4f} is {ours / theirs:.3f} of stock's {theirs:.4f}")
    return ours / theirs


def all_calls(comfyui, family, precision="int8"):
    calls = STEPS * len(block_linears(family, weights_of(comfyui, family)))
    return f"QuickDiT ran {calls} of {calls} {precision} layer calls"


def skip_unless_it_runs(precision):
    if precision != PRECISIONS[precision].runs_as(operations_for(DEVICE).tuning, False, "")[0].NAME:
        pytest.skip("this GPU runs it as another precision")


@families([*TINY, "wan-vace"], quick=["h3", "z-image", "wan", "flux-1"])
def test_a_pinned_float_file_runs_every_block_linear_on_our_kernels_with_stocks_int8_error(comfyui, family):
    name = float_file(comfyui, family)
    job = family_graph(family, name, attention="exact", sha256=sha256((comfyui.models / name).read_bytes()))
    result = comfyui.run(job)
    assert 0.5 < error_ratio(comfyui, family, result) <= 1.1
    assert [line.partition(" on ")[0] for line in result.warnings] == [all_calls(comfyui, family)]
    assert quantized_layers(comfyui, job) == dict.fromkeys(block_linears(family, weights_of(comfyui, family)), "int8")
    assert "is not the pinned file" in comfyui.run(family_graph(family, name, sha256="0" * 64)).error


@families(TINY)
def test_exact_is_stock_with_and_without_a_lora(comfyui, family):
    name, lora = float_file(comfyui, family), lora_file(comfyui, family)
    job = partial(family_graph, family, name, precision="exact")
    assert relative_error(comfyui.run(job()).latent(), on_stock(comfyui, family, name)) < 1e-4
    assert relative_error(comfyui.run(with_lora(job(), lora)).latent(), on_stock(comfyui, family, name, lora)) < 1e-4


@families([*ONE_EACH, "h3-pruned", "wan-i2v", "flux-2"])
def test_an_int8_file_takes_a_lora_and_offloading(comfyui, family):
    name, lora = int8_file(comfyui, family), lora_file(comfyui, family)
    job = partial(family_graph, family, name, attention="exact")
    plain = comfyui.run(job())
    assert error_ratio(comfyui, family, plain) <= 1.1
    assert all_calls(comfyui, family) in plain.texts["sampler"]
    assert relative_error(plain.latent(), on_stock(comfyui, family, name, lora)) > 0.2
    assert torch.equal(comfyui.run(through(job(), "StandInOffload")).latent(), plain.latent())
    merged = comfyui.run(with_lora(job(), lora))
    assert error_ratio(comfyui, family, merged, lora=lora) <= 1.1
    assert all_calls(comfyui, family) in merged.texts["sampler"]
    offloaded = comfyui.run(through(with_lora(job(), lora), "StandInOffload"))
    assert error_ratio(comfyui, family, offloaded, lora=lora) <= 1.1


def decoded_file(comfyui, family, precision):
    """comfy-kitchen's weights in stock's nearest format, as floats."""
    weights = weights_of(comfyui, family)
    tensors = rounded(weights, block_linears(family, weights), precision)
    return save_model(comfyui, family, f"decoded-{family}-{precision}.safetensors", tensors)


@pytest.mark.parametrize("precision", ["mxfp8", *FOUR_BIT])
@families(ONE_EACH)
def test_the_other_precisions_take_a_lora_and_keep_8_bits_of_modulation(comfyui, family, precision):
    skip_unless_it_runs(precision)
    weights, lora = weights_of(comfyui, family), lora_file(comfyui, family)
    job = family_graph(family, float_file(comfyui, family), precision=precision, attention="exact")
    layers = dict.fromkeys(block_linears(family, weights), precision)
    modulation = block_linears(family, weights, modulation=True) if precision in FOUR_BIT else []
    assert quantized_layers(comfyui, job) == layers | dict.fromkeys(modulation, "int8")
    result = comfyui.run(with_lora(job, lora))
    assert all_calls(comfyui, family, precision) in result.texts["sampler"]
    assert error_ratio(comfyui, family, result, decoded_file(comfyui, family, precision), lora) <= AFTER_MERGING
    with_it, without = (on_stock(comfyui, family, float_file(comfyui, family), x) for x in (lora, None))
    assert relative_error(result.latent(), with_it) < 0.6 * relative_error(without, with_it)


@pytest.mark.parametrize("family, layout", [("h3-uneven", "TensorWiseINT8Layout"), ("h3-pruned", None)])
@pytest.mark.slow
def test_in_4_bits_h3s_modulation_takes_8_at_any_width_but_the_pruned_one(comfyui, family, layout):
    name, lora = float_file(comfyui, family), lora_file(comfyui, family)
    job = family_graph(family, name, precision="int4-a4", attention="exact")
    assert quantized_layers(comfyui, job).get("blocks.1.adaln_proj.linear") == layout
    result = comfyui.run(with_lora(job, lora))
    assert error_ratio(comfyui, family, result, decoded_file(comfyui, family, "int4-a4"), lora) <= AFTER_MERGING


@pytest.mark.parametrize("precision", ["auto", "int4-a4", "exact"])
@pytest.mark.slow
def test_a_file_with_modulation_in_4_bits_runs_it_in_8(comfyui, precision):
    weights = weights_of(comfyui, family := "qwen-image")
    modulation = block_linears(family, weights, modulation=True)
    packed = quantized(weights, block_linears(family, weights) + modulation, "nvfp4")
    name = save_model(comfyui, family, f"packed-modulation-{precision}.safetensors", packed)
    layers = quantized_layers(comfyui, family_graph(family, name, precision=precision))
    assert {layers[layer] for layer in modulation} == {"int8"}


@pytest.mark.parametrize("source", ["plain-fp8", "fp8-by-row"])
@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.slow
def test_fp8_modulation_that_comfyui_would_widen_stays_in_8_bits(comfyui, source, precision):
    name, modulation = source_file(comfyui, source), block_linears("flux-1", weights_of(comfyui, "flux-1"), True)
    job = family_graph("flux-1", name, precision=precision)
    layers = quantized_layers(comfyui, job)
    assert {layers.get(layer) for layer in modulation} == {"int8"}
    expected = on_stock(comfyui, "flux-1", float_file(comfyui, "flux-1"))
    assert relative_error(comfyui.run(job).latent(), expected) < 0.2


@families(ONE_EACH)
def test_a_quantized_file_keeps_its_float_layers_in_any_precision(comfyui, family):
    weights = weights_of(comfyui, family)
    in_float, *others = sorted(block_linears(family, weights))
    name = save_model(comfyui, family, f"mixed-{family}.safetensors", quantized(weights, others))
    for precision in ("auto", "int4-a4"):
        layers = quantized_layers(comfyui, family_graph(family, name, precision=precision))
        assert layers.keys() - set(block_linears(family, weights, modulation=True)) == set(others), in_float


@families(ONE_EACH)
def test_mlps_in_chunks_of_rows_give_the_same_result(comfyui, family):
    job = partial(family_graph, family, int8_file(comfyui, family), attention="exact")
    whole, chunked = comfyui.run(job()), comfyui.run(through(job(), "StandInChunkRows", rows=20))
    assert relative_error(chunked.latent(), whole.latent()) < 1e-3
    calls = [int(result.texts["sampler"].split()[2]) for result in (whole, chunked)]
    assert calls[1] > calls[0]


@needs_gpu
def test_on_a_gpu_in_comfyuis_own_dtypes_and_dynamic_vram_with_a_lora(comfyui, tmp_path):
    """The shared ComfyUI runs in fp32, and gives what is expected."""
    ratios = {}
    with ComfyUI(tmp_path) as default:
        for family in TINY:
            name, peer, lora = (write(comfyui, family) for write in (float_file, int8_file, lora_file))
            for file in (f"diffusion_models/{name}", f"diffusion_models/{peer}", f"loras/{lora}"):
                (default.base / "models" / file).symlink_to(comfyui.base / "models" / file)
            result = default.run(with_lora(family_graph(family, name, attention="exact"), lora))
            expected = on_stock(comfyui, family, name, lora)
            ours, theirs = (
                relative_error(x, expected) for x in (result.latent(), on_stock(default, family, peer, lora))
            )
            ratios[family] = ours / theirs
            print(f"{family}: {ours:.4f} beside stock's {theirs:.4f}. {result.texts['sampler']}")
            assert f"{all_calls(comfyui, family)} on fused kernels" in result.texts["sampler"]
    assert max(ratios.values()) <= 1.2, ratios
