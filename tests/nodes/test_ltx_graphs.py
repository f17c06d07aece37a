"""LTX among other nodes and bad inputs: it gives stock's clip, or says truly why not."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from quickdit.engine.formats import PRECISIONS, QUANTIZED
from quickdit.tests.support.devices import DEVICE
from quickdit.tests.support.ltx_jobs import (
    FLOAT,
    INT8,
    in_float32,
    lora_name,
    ltx_graph,
    save_ltx,
    with_hook_lora,
    with_lora,
    with_prompt_through,
)
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.workflows import node, through

pytestmark = pytest.mark.usefixtures("ltx_files")
MLP_LINEARS = 2 * 2 * 2  # in the video's MLP of two blocks, for two steps
BYPASS = "LoraLoaderBypassModelOnly"
# Room for each precision's own error on this model.
BOUNDS = {"exact": 1e-4, "int8": 0.03, "mxfp8": 0.08, "int4": 0.15, "int4-a4": 0.2, "nvfp4": 0.2}


def precisions(*quick, among=PRECISIONS):
    marked = [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in among]
    return pytest.mark.parametrize("precision", marked)


def share_of_effect(result, plain, expected):
    """Rounding errors point elsewhere, so this sees a change that is no larger than they are."""
    return (result - plain) @ (expected - plain) / (expected - plain).square().sum()


def in_chunks(job):
    return through(job, "StandInChunkRows", rows=20)  # of the video's 48


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the state is set by hand, for a ComfyUI without dynamic VRAM")
@precisions("exact", "int8")
def test_a_prefetched_mlp_gets_its_lora_once_however_many_chunks(comfyui, precision):
    def prefetched(**options):
        return through(with_lora(comfyui, ltx_graph(**options), BYPASS), "StandInPrefetch")

    expected = comfyui.run(prefetched(precision=precision, stock=precision == "exact")).latent()
    result = comfyui.run(in_chunks(prefetched(precision=precision)))
    assert relative_error(result.latent(), expected) < min(BOUNDS[precision], 0.01)
    assert result.log.count("a LoRA is merged") == MLP_LINEARS


@precisions("exact", "int8")
def test_an_mlp_with_weight_patches_runs_them_once_however_many_chunks(comfyui, precision):
    def job():
        return through(with_lora(comfyui, ltx_graph(precision=precision)), "StandInLogWeightPatches")

    result = comfyui.run(in_chunks(job()))
    assert result.log.count("a LoRA is merged") == MLP_LINEARS
    assert relative_error(result.latent(), comfyui.run(job()).latent()) < min(BOUNDS[precision], 0.01)


@precisions("exact", "int8")
def test_a_bypass_lora_and_hooks_give_stocks_clip_also_when_it_is_long(comfyui, precision):
    plain = comfyui.run(ltx_graph(stock=True)).latent()
    changes = partial(with_lora, comfyui, loader=BYPASS), partial(through, class_type="StandInHookMlps", gain=3.0)
    for change, is_chunked in zip(changes, (True, False), strict=True):
        expected = comfyui.run(change(ltx_graph(stock=True))).latent()
        result = comfyui.run(in_chunks(change(ltx_graph(precision=precision))))
        assert relative_error(result.latent(), expected) < BOUNDS[precision]
        assert 0.8 < share_of_effect(result.latent(), plain, expected) < 1.2
        calls = 112 + 2 * MLP_LINEARS * is_chunked
        assert precision == "exact" or f"ran {calls} of {calls}" in result.texts["sampler"]


@precisions("int8", among=["exact", "int8", "nvfp4"])
@pytest.mark.parametrize("key", ["patchify_proj.weight", "transformer_blocks.1.scale_shift_table"])
def test_a_nan_in_a_weight_stops_the_job_and_is_named(comfyui, precision, key):
    tensors = {key: x.clone() for key, x in load_file(comfyui.models / FLOAT).items()}
    tensors[key][1, 1] = torch.nan
    name = save_ltx(comfyui, f"nan-{precision}-{key}.safetensors", tensors)
    assert f"the weight {key} holds NaN" in comfyui.run(ltx_graph(name, precision=precision)).error


@precisions("int8")
def test_a_nan_from_an_input_or_a_layer_stops_the_job_and_spoils_nothing(comfyui, precision):
    job = partial(ltx_graph, precision=precision)
    expected = comfyui.run(job()).latent()
    assert "its prompt holds NaN" in comfyui.run(with_prompt_through(job(), "StandInNanPrompt", "conditioning")).error
    overflow = comfyui.run(through(job(), "StandInHookMlps", gain=3e38))
    assert "NaN or infinity, first at transformer_blocks.0.ff.net.0.proj." in overflow.error
    assert torch.equal(comfyui.run(job()).latent(), expected)


def test_a_hook_lora_on_float_weights_gives_stocks_clip(comfyui):
    ours, stock = (
        with_hook_lora(ltx_graph(in_float32(comfyui), precision="exact", stock=s), lora_name(comfyui))
        for s in (False, True)
    )
    assert torch.equal(expected := comfyui.run(stock).latent(), comfyui.run(ours).latent())
    assert relative_error(comfyui.run(ltx_graph(stock=True)).latent(), expected) > 0.1


@precisions("exact", "int8")
def test_a_hook_lora_on_quantized_weights_is_refused_by_name(comfyui, precision):
    name = INT8 if precision == "exact" else FLOAT
    error = comfyui.run(with_hook_lora(ltx_graph(name, precision=precision), lora_name(comfyui))).error
    assert "QuickDiT does not support hook LoRAs" in error
    assert "Create Hook LoRA" in error
    assert comfyui.run(ltx_graph(name, precision=precision)).error is None


@precisions("int8", among=QUANTIZED)
def test_a_quantized_model_can_be_merged_into_another(comfyui, precision):
    job = with_lora(comfyui, ltx_graph(precision=precision))
    expected = comfyui.run(with_lora(comfyui, ltx_graph(stock=True))).latent()
    job["float"] = ltx_graph(stock=True)["model"]
    job["merged"] = node("ModelMergeSimple", model1=["float", 0], model2=job["sampler"]["inputs"]["model"], ratio=0.0)
    job["sampler"]["inputs"]["model"] = ["merged", 0]
    result, plain = (comfyui.run(graph).latent() for graph in (job, ltx_graph(stock=True)))
    assert relative_error(result, expected) < BOUNDS[precision]
    assert 0.8 < share_of_effect(result, plain, expected) < 1.2


@pytest.mark.slow
@pytest.mark.parametrize("precision", QUANTIZED)
def test_torch_compile_gives_the_same_clip_and_counts(comfyui, precision):
    expected = comfyui.run(ltx_graph(precision=precision))
    result = comfyui.run(through(ltx_graph(precision=precision), "StandInCompile"))
    assert relative_error(result.latent(), expected.latent()) < 1e-3
    assert result.texts["sampler"] == expected.texts["sampler"]


def test_the_counts_are_true_of_a_second_copy_of_the_model(comfyui):
    expected = comfyui.run(ltx_graph()).texts["sampler"]
    assert comfyui.run(through(ltx_graph(), "StandInSecondCopy", path="", replacement="")).texts["sampler"] == expected


def test_a_schedule_of_no_steps_blames_no_node(comfyui):
    job = ltx_graph() | {"euler": node("KSamplerSelect", sampler_name="euler")}
    job["sigmas"] = node("ManualSigmas", sigmas="0.5")  # as Split Sigmas gives at step 0
    inputs = {name: job["sampler"]["inputs"][name] for name in ("model", "positive", "negative", "latent_image", "cfg")}
    inputs |= {"add_noise": True, "noise_seed": 0, "sampler": ["euler", 0], "sigmas": ["sigmas", 0]}
    result = comfyui.run(job | {"sampler": node("SamplerCustom", **inputs)})
    assert (result.error, result.texts.get("sampler")) == (None, None)
