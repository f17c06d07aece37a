"""The pipeline's LoRA calls on our transformer, beside the same calls on diffusers' own, which PEFT serves."""

import pytest
import torch
from diffusers import QwenImage21Pipeline
from safetensors.torch import save_file

from quickdit.pipeline import load_transformer
from quickdit.tests.support.tiny_pipeline import distance, draw, open_pipeline

BOUND, VISIBLE, RANK = 1e-3, 3e-2, 4
BLOCK_LAYERS = ["transformer_blocks.0.attn.to_k", "transformer_blocks.1.attn.to_out.0"]
MLP = [f"transformer_blocks.0.img_mlp.{name}" for name in ("gate_layer", "proj", "out")]
OUTER_LAYERS = ["img_in", "txt_in.in_layer", "modulation.1", "proj_out"]


@pytest.fixture
def theirs(tiny_pipeline):
    return open_pipeline(tiny_pipeline)


@pytest.fixture
def ours(tiny_pipeline, theirs):
    transformer = load_transformer(tiny_pipeline / "transformer", "exact", device="cpu")
    return QwenImage21Pipeline(**theirs.components | {"transformer": transformer})


@pytest.fixture
def lora(oracle):
    def make(layers=(*BLOCK_LAYERS, *MLP, *OUTER_LAYERS), seed=0, prefix="transformer."):
        generator, tensors = torch.Generator().manual_seed(seed), {}
        for layer in layers:
            n, k = oracle.get_submodule(layer).weight.shape
            tensors[f"{prefix}{layer}.lora_A.weight"] = torch.randn(RANK, k, generator=generator) / k**0.5
            tensors[f"{prefix}{layer}.lora_B.weight"] = torch.randn(n, RANK, generator=generator) / 3
        return tensors

    return make


def latents(pipe, **options):
    return draw(pipe, output_type="latent", num_inference_steps=2, **options)


def test_the_picture_is_diffusers_own(ours, theirs, lora, tmp_path):
    plain = draw(ours)  # which leaves a prefix without the LoRA
    save_file(lora(), tmp_path / "style.safetensors")
    for pipe in (ours, theirs):
        pipe.load_lora_weights(tmp_path / "style.safetensors")
    assert distance(plain, expected := draw(theirs)) > VISIBLE
    assert distance(draw(ours), expected) < BOUND
    ours.unload_lora_weights()
    assert torch.equal(draw(ours), plain)


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_every_call_does_what_it_does_in_diffusers(ours, theirs, lora):
    calls = [
        lambda pipe: pipe.load_lora_weights(lora(), adapter_name="a"),
        lambda pipe: pipe.load_lora_weights(lora(MLP, seed=1)),
        lambda pipe: pipe.set_adapters(["a", "default_1"], [0.5, -1.0]),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: pipe.enable_lora(),
        lambda pipe: pipe.load_lora_weights(lora(seed=2), adapter_name="a", hotswap=True),
        lambda pipe: pipe.delete_adapters("default_1"),
        lambda pipe: pipe.fuse_lora(lora_scale=0.5),
        lambda pipe: pipe.unfuse_lora(),
        lambda pipe: pipe.set_adapters("a"),
        lambda pipe: (pipe.fuse_lora(lora_scale=0.3), pipe.unload_lora_weights()),
        lambda pipe: pipe.load_lora_weights(lora(MLP, seed=1), adapter_name="a"),
    ]
    last, scale = latents(theirs), {"attention_kwargs": {"scale": 0.7}}
    for index, call in enumerate(calls):
        call(ours), call(theirs)
        expected = latents(theirs, **scale)
        assert distance(expected, last) > VISIBLE, index
        assert distance(latents(ours, **scale), expected) < BOUND, index
        assert ours.get_active_adapters() == theirs.get_active_adapters(), index
        assert ours.fused_loras == theirs.fused_loras, index
        last = expected
    assert ours.get_list_adapters() == {"transformer": ["a"]}


def test_a_calls_scale_lasts_for_that_call(ours, theirs, lora):
    for pipe in (ours, theirs):
        pipe.load_lora_weights(lora())
    for options in ({}, {"attention_kwargs": {"scale": 0.4}}, {}):
        assert distance(latents(ours, **options), latents(theirs, **options)) < BOUND


def test_an_alpha_in_the_header_counts(ours, theirs, lora, tmp_path):
    layers = [*BLOCK_LAYERS, *MLP]
    settings = {"r": RANK, "lora_alpha": 3, "alpha_pattern": {"proj": 1}, "use_rslora": True, "target_modules": layers}
    tensors = lora(layers, prefix="")
    QwenImage21Pipeline.save_lora_weights(tmp_path, tensors, transformer_lora_adapter_metadata=settings)
    for pipe in (ours, theirs):
        pipe.load_lora_weights(tmp_path)
    assert distance(latents(ours), expected := latents(theirs)) < BOUND
    ours.load_lora_weights(tensors)
    assert distance(latents(ours), expected) > VISIBLE


def kohya(layer, half):
    return f"lora_unet_{layer.replace('.', '_')}.{half.replace('_A', '_down').replace('_B', '_up')}"


SPELLINGS = {
    "Kohya": kohya,
    "ComfyUI": lambda layer, half: f"diffusion_model.{layer}.{half}",
    "DiffSynth": lambda layer, half: f"{layer}.{half.replace('.weight', '.default.weight')}",
    "diffusers": lambda layer, half: f"transformer.{layer}.{half}",
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_other_spellings_with_an_alpha(ours, theirs, lora, spell):
    layers, halves = [*BLOCK_LAYERS, *MLP], ("lora_A.weight", "lora_B.weight")
    plain = lora(layers)
    spelled = {spell(layer, half): plain[f"transformer.{layer}.{half}"] for layer in layers for half in halves}
    ours.load_lora_weights(spelled | {spell(layer, "alpha"): torch.tensor(RANK / 2) for layer in layers})
    theirs.load_lora_weights(plain)
    assert distance(latents(ours), latents(theirs, attention_kwargs={"scale": 0.5})) < BOUND


def test_a_fused_mlp_has_the_gates_first(ours, theirs, lora):
    split, (gate, up) = lora(MLP[:2]), (f"transformer.{layer}" for layer in MLP[:2])
    down = split[f"{up}.lora_A.weight"] = split[f"{gate}.lora_A.weight"]
    both = torch.cat([split[f"{gate}.lora_B.weight"], split[f"{up}.lora_B.weight"]])
    fused = gate.replace("gate_layer", "gate_up")
    ours.load_lora_weights({f"{fused}.lora_A.weight": down, f"{fused}.lora_B.weight": both})
    theirs.load_lora_weights(split)
    assert distance(latents(ours), latents(theirs)) < BOUND


def test_int8_takes_a_lora(tiny_pipeline, theirs, lora):
    ours = open_pipeline(
        tiny_pipeline, transformer=load_transformer(tiny_pipeline / "transformer", "int8", device="cpu")
    )
    plain = latents(ours)
    for pipe in (ours, theirs):
        pipe.load_lora_weights(lora([*BLOCK_LAYERS, *MLP]))
    expected = latents(theirs)
    assert distance(latents(ours), expected) < distance(plain, expected) / 10


def test_what_cannot_be_applied_is_named_and_changes_nothing(ours, lora, caplog):
    good, name = lora(["img_in"]), "transformer.img_in.lora_B.weight"
    wrong = {
        "add_q_proj": good | {"transformer.transformer_blocks.0.attn.add_q_proj.lora_A.weight": good[name]},
        "transformer_blocks.2": good | {"transformer.transformer_blocks.2.attn.to_q.lora_A.weight": good[name]},
        "lora_magnitude_vector": good | {"transformer.img_in.lora_magnitude_vector": torch.ones(256)},
        "img_in has only its lora_B": {name: good[name]},
        "lora_B of img_in twice": good | {"img_in.lora_B.weight": good[name]},
        r"img_in is \[256, 64\]": good | {name: good[name][:-1]},
        "img_in holds NaN": good | {name: good[name] * torch.nan},
        "no weights": {"text_encoder.q_proj.lora_A.weight": good[name]},
    }
    for message, tensors in wrong.items():
        with pytest.raises(ValueError, match=f"QuickDiT.*{message}"):
            ours.load_lora_weights(tensors)
    assert "text_encoder.q_proj" in caplog.text and ours.get_list_adapters() == {"transformer": []}

    ours.load_lora_weights(good, adapter_name="a")
    with pytest.raises(ValueError, match="already has a LoRA named 'a'"):
        ours.load_lora_weights(good, adapter_name="a")
    with pytest.raises(RuntimeError, match=r"QuickDiT.*LoRA scale.*img_in"):
        ours.set_adapters("a", {"transformer": {"img_in": 0.5}})
