"""LoRAs through the stock nodes. What each should do to a weight is worked out here from its definition."""

import copy
import itertools
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.oracle import fuse_mlp
from quickdit.tests.support.random_weights import quantized_by_kitchen
from quickdit.tests.support.small_jobs import described, graph, patched, sampled_by_diffusers, unload
from quickdit.tests.support.workflows import through

MLP = "transformer_blocks.1.img_mlp"
BLOCK_LAYERS = ["transformer_blocks.0.attn.to_k", f"{MLP}.gate_layer", f"{MLP}.proj", f"{MLP}.out"]
OUTER_LAYERS = ["img_in", "txt_in.in_layer", "modulation.1", "proj_out"]
# ComfyUI knows the first for every layer of every model, and the second for all of Qwen-Image's but a fused MLP.
COMMON_PREFIXES, QWEN_PREFIXES = ["diffusion_model.", "lora_unet_"], ["transformer.", "lycoris_", ""]
_names = itertools.count()


def small(*shape):
    return torch.randn(shape) * 0.06


def lora(weight):
    up, down = small(len(weight), 4), small(4, weight.shape[1])
    return {"lora_up.weight": up, "lora_down.weight": down, "alpha": torch.tensor(8.0)}, 2 * up @ down


def lokr(weight):
    first, second = small(4, 4) * 4, small(len(weight) // 4, weight.shape[1] // 4)
    return {"lokr_w1": first, "lokr_w2": second}, torch.kron(first, second)


def loha(weight):
    a, c, b, d = (small(*shape) * 4 for shape in [(len(weight), 4)] * 2 + [(4, weight.shape[1])] * 2)
    return {"hada_w1_a": a, "hada_w1_b": b, "hada_w2_a": c, "hada_w2_b": d}, (a @ b) * (c @ d)


def dora(weight):
    (tensors, change), length = lora(weight), weight.norm(dim=0, keepdim=True) * (1 + small(1, weight.shape[1]))
    return tensors | {"dora_scale": length}, (weight + change) * length / (weight + change).norm(dim=0) - weight


def glora(weight):
    rows, columns = weight.shape
    a1, a2, b1, b2 = small(columns, 4), small(4, columns), small(rows, 4), small(4, columns)
    return {"a1.weight": a1, "a2.weight": a2, "b1.weight": b1, "b2.weight": b2}, weight @ a1 @ a2 + b1 @ b2


def oft(weight):
    blocks = small(len(weight) // 8, 8, 8) / 2
    skew = blocks - blocks.mT
    rotation = torch.block_diag(*(torch.eye(8) + skew) @ (torch.eye(8) - skew).inverse())
    return {"oft_blocks": blocks, "alpha": torch.tensor(0.0)}, rotation.T @ weight - weight


def diff(weight):
    change = small(*weight.shape) / 4
    return {"diff": change}, change


def adapter(weights, kind=lora, layers=BLOCK_LAYERS):
    """Its tensors by layer, and its change to each weight."""
    made = {layer: kind(weights[f"{layer}.weight"].float()) for layer in layers}
    return {layer: m[0] for layer, m in made.items()}, {f"{layer}.weight": m[1] for layer, m in made.items()}


@pytest.fixture
def with_lora(comfyui):
    def add(graph, tensors, strength=1.0, prefix="diffusion_model."):
        name, joint = f"{next(_names)}.safetensors", "_" if prefix.endswith("_") else "."
        flat = {f"{prefix}{layer.replace('.', joint)}.{k}": x for layer, own in tensors.items() for k, x in own.items()}
        save_file({key: x.clone() for key, x in flat.items()}, comfyui.base / "models" / "loras" / name)
        return through(graph, "LoraLoaderModelOnly", lora_name=name, strength_model=strength)

    return add


@pytest.fixture(scope="module", autouse=True)
def other_files(comfyui, checkpoint):
    fused = fuse_mlp(load_file(checkpoint))
    save_file(fused, comfyui.models / "fused.safetensors")
    save_file(quantized_by_kitchen(fused), comfyui.models / "fused-int8.safetensors")


def merged(oracle, *changes):
    model = copy.deepcopy(oracle)
    for strength, change in changes:
        for key, difference in change.items():
            model.get_parameter(key).add_(strength * difference)
    return sampled_by_diffusers(model)


@pytest.mark.parametrize("kind", [lora, lokr, loha, dora, glora, oft, diff])
def test_every_kind_on_every_sort_of_layer_gives_the_float_merge(comfyui, oracle, weights, with_lora, kind):
    tensors, change = adapter(weights, kind, BLOCK_LAYERS + OUTER_LAYERS)
    expected = merged(oracle, (1.0, change))
    assert relative_error(sampled_by_diffusers(oracle), expected) > 0.1
    for precision, bound in (("exact", 1e-3), ("int8", 0.04)):
        result = comfyui.run(with_lora(graph("fused.safetensors", precision=precision), tensors))
        assert relative_error(result.latent(), expected) < bound


def test_loras_stack_at_any_strength(comfyui, oracle, weights, with_lora):
    first, second = adapter(weights), adapter(weights, diff, [*BLOCK_LAYERS, "transformer_blocks.0.attn.norm_q"])
    stacked = with_lora(with_lora(graph(precision="exact"), first[0], 1.7), second[0], -0.4)
    assert relative_error(comfyui.run(stacked).latent(), merged(oracle, (1.7, first[1]), (-0.4, second[1]))) < 1e-3


def test_every_spelling_on_either_layout_gives_one_result(comfyui, weights, with_lora):
    fused, _ = adapter(fuse_mlp(weights), lora, [f"{MLP}.gate_up"])
    (whole,) = fused.values()
    halves = zip(("gate_layer", "proj"), whole["lora_up.weight"].chunk(2), strict=True)
    split = {f"{MLP}.{name}": whole | {"lora_up.weight": up} for name, up in halves}
    results = [
        comfyui.run(with_lora(graph(name, precision="exact", steps=1), tensors, prefix=prefix)).latent()
        for name in ("small.safetensors", "fused.safetensors")
        for tensors, its_prefixes in ((split, COMMON_PREFIXES + QWEN_PREFIXES), (fused, COMMON_PREFIXES))
        for prefix in its_prefixes
    ]
    assert max(relative_error(result, results[0]) for result in results) < 1e-5
    assert relative_error(comfyui.run(graph(precision="exact", steps=1)).latent(), results[0]) > 0.01


@pytest.mark.parametrize("prefix", QWEN_PREFIXES)
def test_a_spelling_that_comfyui_drops_is_named(comfyui, weights, with_lora, prefix):
    (fused, _), (other, _) = adapter(fuse_mlp(weights), lora, [f"{MLP}.gate_up"]), adapter(weights, lora, ["img_in"])
    alone, both, rest = (
        comfyui.run(with_lora(graph("fused.safetensors", steps=1), tensors, prefix=prefix))
        for tensors in (fused, fused | other, other)
    )
    assert "gate_up" in alone.error
    assert ["gate_up" in text for text in both.warnings] == [True]
    assert torch.equal(both.latent(), rest.latent())


def test_a_lora_with_an_attention_hint_applies(comfyui, weights, with_lora):
    tensors, hint = adapter(weights)[0], torch.tensor(list(b'{"attention": "comfy_kitchen_int8"}'), dtype=torch.uint8)
    hinted = tensors | {"transformer_blocks.0.attn.comfy_attention": {"config": hint}}
    assert torch.equal(*(comfyui.run(with_lora(graph(steps=1), its)).latent() for its in (hinted, tensors)))


@pytest.mark.parametrize("name", ["small.safetensors", "fused-int8.safetensors"])
def test_equal_settings_give_equal_bits(comfyui, weights, with_lora, name):
    (a, _), (b, _) = adapter(weights), adapter(weights, lokr, BLOCK_LAYERS[:1] + OUTER_LAYERS)

    def run(tensors=None):
        return comfyui.run(with_lora(graph(name), tensors) if tensors else graph(name)).latent()

    none, first, again, other, back = run(), run(a), run(a), run(b), run()
    assert torch.equal(first, again)
    assert torch.equal(none, back)
    assert min(relative_error(x, y) for x, y in itertools.combinations([none, first, other], 2)) > 0.01
    for tensors, expected in ((a, first), (a, first), (None, none)):
        unload(comfyui, graph(name))
        assert torch.equal(run(tensors), expected)


def test_a_change_under_half_a_step_reaches_the_picture_from_an_int8_file(comfyui, oracle, weights, with_lora):
    layers = [key.removesuffix(".weight") for key, w in weights.items() if "blocks" in key and w.ndim == 2]
    # A step is about 1 / 42 of a weight's deviation.
    changes = {
        layer: (torch.rand_like(w := weights[f"{layer}.weight"].float()) - 0.5) * w.std() / 84 for layer in layers
    }
    tensors = {layer: {"diff": change} for layer, change in changes.items()}
    effect = merged(oracle, (1, {f"{layer}.weight": c for layer, c in changes.items()})) - sampled_by_diffusers(oracle)
    plus, minus = (comfyui.run(with_lora(graph("fused-int8.safetensors"), tensors, s)).latent() for s in (1.0, -1.0))
    assert 0.7 < ((plus - minus) / 2 * effect).sum() / effect.square().sum() < 1.3


def test_a_new_seed_opens_no_file_and_builds_nothing(comfyui, weights, with_lora):
    job = with_lora(graph(), adapter(weights)[0])
    assert "a model file is opened" in comfyui.run(job).log
    for seed in (1, 2):
        job["sampler"]["inputs"]["seed"] = seed
        result = comfyui.run(job)
        assert "a model file is opened" not in result.log
        assert {(node, total) for node, _, total in result.progress} == {("sampler", 4)}
        unload(comfyui, job)


def test_merging_another_models_weights_in_is_right(comfyui, oracle):
    expected = merged(oracle, (-0.5, {"proj_out.weight": oracle.proj_out.weight}))
    assert relative_error(comfyui.run(patched("merge", precision="exact")).latent(), expected) < 1e-3


def with_rows_patched(starts, strength=1.0, model_strength=1.0):
    inputs = {"starts": json.dumps(starts), "strength": strength, "model_strength": model_strength}
    return through(graph(precision="exact"), "StandInPatchRows", **inputs)


@pytest.mark.parametrize(
    "start, strengths",
    [(100, [(1.0, 1.0)]), (0, [(1.0, 1.0), (-1.0, 1.0)]), (0, [(0.0, 0.2)])],
    ids=["inner rows", "a new strength", "only the model's strength"],
)
def test_a_patch_of_some_rows_follows_its_offset_and_strengths(comfyui, oracle, start, strengths):
    weight, rows = oracle.get_parameter(key := f"{MLP}.proj.weight"), slice(start, start + 64)
    for strength, model_strength in strengths:
        change = torch.zeros_like(weight)
        change[rows] = strength * torch.eye(64, 256) + (model_strength - 1) * weight[rows]
        result = comfyui.run(with_rows_patched({f"{MLP}.proj": start}, strength, model_strength))
        assert relative_error(result.latent(), merged(oracle, (1, {key: change}))) < 1e-3


def test_one_set_of_rows_under_two_names_is_an_error(comfyui):
    assert "two names" in comfyui.run(with_rows_patched({f"{MLP}.gate_layer": 0, f"{MLP}.gate_up": 0})).error


def test_a_lora_at_strength_0_rebuilds_nothing(comfyui):
    """ComfyUI's own node skips such a LoRA, but others do not."""
    expected = comfyui.run(graph(precision="exact")).latent()
    result = comfyui.run(with_rows_patched({f"{MLP}.proj": 0}, strength=0.0))
    assert torch.equal(result.latent(), expected)
    assert "a model file is opened" not in result.log


@pytest.mark.parametrize(
    "tensors, message",
    [
        ({BLOCK_LAYERS[0]: lora(torch.ones(3072, 3072))[0]}, "for the older, 3072-wide Qwen-Image"),
        ({BLOCK_LAYERS[0]: lokr(torch.ones(3072, 3072))[0]}, "for the older, 3072-wide Qwen-Image"),
        ({f"{MLP}.proj": lora(torch.ones(256, 256))[0]}, f"cannot apply a LoRA to diffusion_model.{MLP}.proj"),
        ({"proj_out": {"diff": torch.ones(3)}}, "SHAPE MISMATCH"),
        ({"proj_out": {"diff": torch.full((64, 256), torch.nan)}}, "This LoRA holds NaN"),
        ({"proj_out": lora(torch.ones(64, 256))[0] | {"alpha": torch.tensor(1e300, dtype=float)}}, "result holds NaN"),
        ({"proj_out": {"diff_b": torch.ones(64)}}, "diffusion_model.proj_out.bias: the model has no such weights"),
        ({"double_blocks.0.img_attn.qkv": lora(torch.ones(8, 8))[0]}, "No key of this LoRA fits"),
    ],
)
def test_a_lora_that_does_not_fit_is_an_error_and_spoils_nothing(comfyui, weights, with_lora, tensors, message):
    expected = comfyui.run(graph()).latent()
    assert message in comfyui.run(with_lora(with_lora(graph(), adapter(weights)[0]), tensors)).error
    assert torch.equal(comfyui.run(graph()).latent(), expected)


def test_a_key_for_no_layer_is_named_on_the_loras_node(comfyui, weights, with_lora):
    result = comfyui.run(with_lora(graph(), adapter(weights)[0] | {"no_such_layer": diff(torch.ones(2))[0]}))
    (warning,) = result.warnings
    assert warning.endswith("have no effect: diffusion_model.no_such_layer.diff")
    assert not comfyui.run(with_lora(graph(), adapter(weights)[0])).warnings


def test_a_node_that_calls_the_model_itself_gets_its_own_clones_weights(comfyui, weights, with_lora):
    def called(job):
        return re.search(r"velocity (\S+)", comfyui.run(described(job, by="StandInCallModel")).log)[1]

    patched_job = with_lora(graph(), adapter(weights)[0])
    plain, first, back, second = called(graph()), called(patched_job), called(graph()), called(patched_job)
    assert plain == back != first == second
