"""Each route by which another node changes a model is an error that names it, and spoils nothing for the next job."""

import pytest
import torch
from safetensors.torch import save_file

from quickdit.tests.support import small_jobs
from quickdit.tests.support.workflows import node, through

LAYER = "transformer_blocks.1.attn.to_out.0"
LORA = {"lora_name": "lora.safetensors", "strength_model": 1.0}


def graph():
    return small_jobs.graph(steps=1)


def with_hook_lora():
    hooked = graph()
    return hooked | {
        "text": hooked["positive"],
        "hook": node("CreateHookLoraModelOnly", **LORA),
        "positive": node(
            "ConditioningSetProperties", cond_NEW=["text", 0], hooks=["hook", 0], strength=1.0, set_cond_area="default"
        ),
    }


def merged():
    return graph() | {
        "merge": node("ModelMergeSimple", model1=["model", 0], model2=["model", 0], ratio=0.5),
        "report": node("StandInDescribe", model=["merge", 0], run=0),
    }


def with_change(layer, kind):
    return through(graph(), "StandInLayerChange", layer=layer, kind=kind)


ROUTES = {
    "hook LoRAs": with_hook_lora,
    "saving the model": lambda: graph() | {"save": node("ModelSave", model=["model", 0], filename_prefix="saved")},
    "reading the weights": lambda: (
        graph()
        | {
            "save": node(
                "LoraSave", model_diff=["model", 0], filename_prefix="x", rank=4, lora_type="standard", bias_diff=False
            )
        }
    ),
    "merging models": merged,
    "torch.compile": lambda: through(graph(), "TorchCompileModel", backend="inductor"),
    "a post_input patch that changes the number": lambda: small_jobs.hooked("drop a token", steps=1),
    "a patch that makes the position embeddings": lambda: small_jobs.hooked("shear", steps=1),
    "replacing a part of the model": lambda: small_jobs.patched("object patch", steps=1),
    "an attn1_patch that changes the number": lambda: small_jobs.hooked("drop a key", steps=1),
    "hooks on a whole block": lambda: with_change("transformer_blocks.1.img_mlp", "halve its input"),
    "hooks on a whole block or on a part": lambda: with_change("transformer_blocks.0.img_norm1", "halve its input"),
    "adding or removing blocks": lambda: with_change("transformer_blocks", "one more"),
    "giving a layer another weight": lambda: with_change(LAYER, "another weight"),
    "giving a layer another weight or a bias": lambda: with_change("img_in", "a bias"),
    "writing into a layer's weight": lambda: with_change(LAYER, "write its weight"),
    "weight wrappers": lambda: small_jobs.patched("weight wrapper", steps=1),
}


@pytest.mark.parametrize("name", ROUTES)
def test_refused_by_name(comfyui, name):
    lora = {
        f"transformer.{LAYER}.lora_A.weight": torch.ones(4, 256),
        f"transformer.{LAYER}.lora_B.weight": torch.ones(256, 4),
    }
    save_file(lora, comfyui.base / "models" / "loras" / LORA["lora_name"])
    expected = comfyui.run(graph()).latent()
    assert f"QuickDiT does not support {name}" in comfyui.run(ROUTES[name]()).error
    assert torch.equal(comfyui.run(graph()).latent(), expected)


def test_a_patch_outside_the_denoiser_is_honoured(comfyui):
    plain = small_jobs.graph()
    shifted = through(plain, "ModelSamplingAuraFlow", shift=5.0)
    assert not torch.equal(comfyui.run(shifted).latent(), comfyui.run(plain).latent())
