"""Other nodes' code on Qwen's layers. diffusers, with the LoRA merged in float, says what should come of it."""

import copy
import re

import pytest
import torch
from safetensors.torch import save_file

from quickdit.engine.formats import PRECISIONS
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.small_jobs import EDIT, described, graph, sampled_by_diffusers
from quickdit.tests.support.workflows import through

NAME, BATCHED = "unmerged.safetensors", {"cfg": 4.0, "batch": 2, **EDIT}
BOUNDS = {"exact": 1e-4, "int8": 0.04, "mxfp8": 0.1, "int4": 0.2, "int4-a4": 0.3, "nvfp4": 0.3}


def saved_lora(comfyui, oracle, size):
    """On every linear, where it is `size` times the weight. Returns the oracle with it merged."""
    merged, lora = copy.deepcopy(oracle), {}
    for key, weight in merged.named_parameters():
        if weight.ndim == 2:
            down, up = torch.randn(8, weight.shape[1]), torch.randn(len(weight), 8) * size * weight.std() / 8**0.5
            lora |= {f"transformer.{key[:-7]}.lora_{side}.weight": x for side, x in (("A", down), ("B", up))}
            weight += up @ down
    save_file(lora, comfyui.base / "models" / "loras" / NAME)
    return merged


def unmerged(job, way, strength=1.0, name=NAME):
    if way == "bypass":
        return through(job, "LoraLoaderBypassModelOnly", lora_name=name, strength_model=strength)
    return through(job, "StandInUnmergedLora", lora_name=name, strength=strength, way=way)


@pytest.fixture(scope="module")
def merged(comfyui, oracle):
    torch.manual_seed(1)
    return saved_lora(comfyui, oracle, 0.5)


@pytest.mark.parametrize("way", ["hooks", "a global hook", "bypass", "another forward", "another module"])
def test_in_exact_it_is_the_float_merge_and_leaves_nothing_behind(comfyui, merged, way):
    plain, expected = comfyui.run(graph(precision="exact", **BATCHED)).latent(), sampled_by_diffusers(merged, **BATCHED)
    result = comfyui.run(unmerged(graph(precision="exact", **BATCHED), way))
    assert relative_error(result.latent(), expected) < BOUNDS["exact"] < 0.3 < relative_error(plain, expected)
    assert result.warnings == []
    assert torch.equal(comfyui.run(graph(precision="exact", **BATCHED)).latent(), plain)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_in_every_precision_and_beside_a_patch_and_outside_a_pass(comfyui, merged, precision):
    job, expected = unmerged(graph(precision=precision), "bypass"), sampled_by_diffusers(merged)
    result = comfyui.run(job).latent()
    assert relative_error(result, expected) < BOUNDS[precision]
    assert relative_error(comfyui.run(through(job, "StandInHook", kind="nothing")).latent(), result) < 1e-5
    errors = re.findall(r"errs by (\S+)", comfyui.run(described(graph(precision=precision), "StandInCallLayers")).log)
    assert len(errors) == 2 * 7 + 8 and max(map(float, errors)) < BOUNDS[precision] * 0.6


def test_loras_on_the_fused_mlp_and_on_its_halves_add_up(comfyui, oracle):
    both, layer = copy.deepcopy(oracle), "transformer_blocks.0.img_mlp"
    for name, rows, changed in [("gate_up", 1536, ["gate_layer", "proj"]), ("proj", 768, ["proj"])]:
        down, up = torch.randn(4, 256) / 16, torch.randn(rows, 4) / 4
        lora = {f"diffusion_model.{layer}.{name}.lora_{side}.weight": x for side, x in (("A", down), ("B", up))}
        save_file(lora, comfyui.base / "models" / "loras" / f"{name}.safetensors")
        for half, change in zip(changed, (up @ down).split(768), strict=True):
            both.get_submodule(f"{layer}.{half}").weight += change
    for precision in ("exact", "int8"):
        job = unmerged(graph(precision=precision), "bypass", name="gate_up.safetensors")
        result = comfyui.run(unmerged(job, "hooks", name="proj.safetensors"))
        assert relative_error(result.latent(), sampled_by_diffusers(both)) < BOUNDS[precision]


@pytest.mark.parametrize(
    "layer, kind",
    [
        ("transformer_blocks.0.attn.to_k", "halve its input in place"),  # v then has the halved input too
        ("transformer_blocks.1.attn.to_v", "halve its input"),
        ("transformer_blocks.0.img_mlp.gate_layer", "halve its input"),
        ("txt_in.in_layer", "halve its input"),
    ],
)
def test_a_pre_hook_does_what_it_does_in_diffusers(comfyui, oracle, layer, kind):
    hook = (lambda _, x: x[0].div_(2)) if kind.endswith("in place") else (lambda _, x: x[0] / 2)
    with oracle.get_submodule(layer).register_forward_pre_hook(hook):
        expected = sampled_by_diffusers(oracle)
    result = comfyui.run(through(graph(precision="exact"), "StandInLayerChange", layer=layer, kind=kind))
    assert (
        relative_error(result.latent(), expected) < 1e-4 < 1e-3 < relative_error(sampled_by_diffusers(oracle), expected)
    )


def test_a_hook_on_a_heads_norm_counts_only_under_an_attn1_patch_as_in_stock(comfyui):
    change = {"layer": "transformer_blocks.0.attn.norm_q", "kind": "note its rows"}
    alone = comfyui.run(job := through(graph(), "StandInLayerChange", **change))
    assert "the layer has" not in alone.log and ["ignores hooks on these" in x for x in alone.warnings] == [True]
    assert "the layer has" in comfyui.run(through(job, "StandInHook", kind="halve values")).log


def test_the_prefix_is_computed_once_a_run_though_the_hooks_are_new_on_each_step(comfyui):
    change = {"layer": "transformer_blocks.0.attn.to_q", "kind": "note its rows"}
    for _ in range(2):
        log = comfyui.run(through(graph(), "StandInLayerChange", **change)).log
        assert re.findall(r"the layer has (\d+) rows", log) == ["9", *["36"] * 4]


def test_hooks_that_go_take_their_prefix_with_them(comfyui, oracle, merged):
    def first_step_merged(**inputs):
        return (merged if inputs["timestep"][0] == 1 else oracle)(**inputs)

    result = comfyui.run(unmerged(graph(precision="exact"), "hooks for the first step"))
    assert relative_error(result.latent(), sampled_by_diffusers(first_step_merged)) < 1e-4


def test_another_strength_reads_no_weight_and_uses_no_old_prefix(comfyui, oracle, merged):
    comfyui.run(unmerged(graph(precision="exact"), "bypass")).latent()
    result = comfyui.run(unmerged(graph(precision="exact"), "bypass", strength=0.5))
    halfway = copy.deepcopy(oracle)
    for weight, changed in zip(halfway.parameters(), merged.parameters(), strict=True):
        weight.lerp_(changed, 0.5)
    assert relative_error(result.latent(), sampled_by_diffusers(halfway)) < 1e-4
    assert "a model file is opened" not in result.log
