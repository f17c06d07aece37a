"""diffusers' own pipeline with our transformer, beside the same with its own."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from diffusers import QwenImage21Pipeline
from diffusers.hooks import FirstBlockCacheConfig
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21AttnProcessor, QwenImage21KVCache
from PIL import Image

from quickdit.engine.qwen_image21.outer_layers import OuterLayers
from quickdit.pipeline import load_transformer
from quickdit.pipeline.renderer import what_runs
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.oracle import CONTEXT_DIM
from quickdit.tests.support.tiny_pipeline import distance, draw, open_pipeline

BOUND, VISIBLE = 1e-3, 3e-2


def picture(colour, size):
    return Image.fromarray(np.random.default_rng(0).integers(0, 60, (*size, 3), dtype="uint8") + np.uint8(colour))


RED, BLUE, GREEN = picture([190, 0, 0], (64, 64)), picture([0, 0, 190], (32, 128)), picture([0, 190, 0], (32, 128))


@pytest.fixture(scope="module")
def theirs(tiny_pipeline):
    return open_pipeline(tiny_pipeline)


@pytest.fixture(scope="module")
def ours(tiny_pipeline):
    """Shared, so that a prefix that an earlier test left must not be taken for another's."""
    return open_pipeline(
        tiny_pipeline, transformer=load_transformer(tiny_pipeline / "transformer", "exact", device="cpu")
    )


def negate(name):
    def callback(pipe, step, timestep, tensors):
        return {name: -tensors[name]} if step == 0 else {}

    return {"callback_on_step_end": callback, "callback_on_step_end_tensor_inputs": [name]}


# Each with a job that differs only in what the case is about.
JOBS = {
    "text": ({}, {"prompt": "two blue whales at sea"}),
    "two references": ({"image": [RED, BLUE]}, {"image": [BLUE, RED]}),
    "CFG": ({"negative_prompt": "blurred and dark", "true_cfg_scale": 4.0}, {}),
    "CFG on an edit": ({"image": RED, "negative_prompt": "", "true_cfg_scale": 4.0}, {"image": RED}),
    "padding, two pictures each": (
        {"prompt": ["a", "two blue whales at sea"], "image": BLUE, "num_images_per_prompt": 2},
        {"prompt": ["two blue whales at sea", "a"], "image": BLUE, "num_images_per_prompt": 2},
    ),
    "a callback's latents": (negate("latents"), {}),
    "a callback's prompt, without the cache": ({**negate("prompt_embeds"), "use_kv_cache": False}, {}),
}


@pytest.mark.parametrize("job, other", JOBS.values(), ids=JOBS)
def test_the_picture_is_diffusers_own(ours, theirs, job, other):
    expected = draw(theirs, **job)
    assert distance(draw(ours, **other), expected) > VISIBLE
    assert distance(draw(ours, **job), expected) < BOUND


def test_a_reference_of_the_same_size_is_not_taken_for_the_last(ours, theirs):
    blue, green = (draw(ours, image=[RED, second], output_type="latent") for second in (BLUE, GREEN))
    expected = draw(theirs, image=[RED, GREEN], output_type="latent")
    assert distance(green, expected) < BOUND and distance(blue, expected) > VISIBLE


def test_with_the_cache_a_callbacks_prompt_is_ignored_as_in_diffusers(ours, theirs):
    assert distance(draw(ours, **negate("prompt_embeds")), draw(theirs, **negate("prompt_embeds"))) < BOUND


def test_the_constructor_takes_it_and_a_folder_needs_no_other(tiny_pipeline, theirs, tmp_path):
    transformer, expected = load_transformer(tiny_pipeline / "transformer", "exact", device="cpu"), draw(theirs)
    shutil.copytree(tiny_pipeline, tmp_path / "rest", ignore=shutil.ignore_patterns("transformer"))
    built = QwenImage21Pipeline(**theirs.components | {"transformer": transformer})
    for pipe in (built, open_pipeline(tmp_path / "rest", transformer=transformer)):
        assert distance(draw(pipe.to("cpu", torch.float32)), expected) < BOUND


def test_int8_is_near_and_says_what_runs(tiny_pipeline, theirs):
    transformer = load_transformer(tiny_pipeline / "transformer", device="cpu")
    latents = draw(open_pipeline(tiny_pipeline, transformer=transformer), output_type="latent")
    assert 1e-3 < relative_error(latents, draw(theirs, output_type="latent")) < 0.05
    expected = {"precision": "int8", "attention": "8bit", "dtype": "float32", "device": "cpu"}
    assert what_runs(transformer._denoiser).items() >= expected.items()
    assert transformer.config.items() >= {(k, v) for k, v in theirs.transformer.config.items() if type(v) is int}


def test_in_bf16_it_is_near_diffusers_own(tiny_pipeline):
    """Both get the same rounded noise and timesteps."""
    transformer = load_transformer(tiny_pipeline / "transformer", "exact", device="cpu", dtype=torch.bfloat16)
    own, with_ours = (
        open_pipeline(tiny_pipeline, dtype=torch.bfloat16, **x) for x in ({}, {"transformer": transformer})
    )
    assert relative_error(draw(with_ours, output_type="latent"), draw(own, output_type="latent")) < 0.02


def test_a_wrong_pin_is_refused(checkpoint):
    with pytest.raises(ValueError, match="0" * 8):
        load_transformer(checkpoint, device="cpu", sha256="0" * 64)


def inputs(**changes):
    """Text, a 3 x 4 reference, text, and a 2 x 4 target: the pipeline never makes an odd side."""
    generator = torch.Generator().manual_seed(0)
    return {
        "hidden_states": torch.randn(1, 20, 64, generator=generator),
        "encoder_hidden_states": torch.randn(1, 6, CONTEXT_DIM, generator=generator),
        "timestep": torch.tensor([0.7]),
        "img_shapes": [[(1, 3, 4), (1, 2, 4)]],
        "img_mask": torch.tensor([[0, 1, 1, 1, 0, 0, 1, 1]]).bool(),
    } | changes


def test_a_reference_of_the_other_parity_is_not_shifted(ours, oracle):
    assert distance(ours.transformer(**inputs()).sample, oracle(**inputs()).sample[:, -8:]) < 1e-4


def test_the_timestep_is_rounded_once(checkpoint, oracle, monkeypatch):
    """ComfyUI's two roundings take this bf16 number to its neighbour."""
    seen, layer = {}, OuterLayers._layer
    candidates = (torch.arange(128, 256) / 512).bfloat16()
    timestep = candidates[(candidates * 1000) / 1000 != candidates][:1]
    monkeypatch.setattr(OuterLayers, "_layer", lambda self, field, x: seen.update({field: x}) or layer(self, field, x))
    load_transformer(checkpoint, "exact", device="cpu", dtype=torch.bfloat16)(**inputs(timestep=timestep))
    assert distance(seen["time_in"], oracle.time_text_embed.time_proj(timestep)[0]) < 2**-8


@pytest.mark.parametrize(
    "change, message",
    [
        ({"img_mask": torch.tensor([[1, 0, 1, 1, 0, 0, 1, 1]]).bool()}, "img_mask"),
        ({"img_mask": torch.tensor([[0, 1, 1, 0, 0, 0, 1, 1]]).bool()}, "img_mask"),
        ({"img_mask": torch.tensor([[0, 1, 1, 1, 0, 0, 1]]).bool()}, "img_mask"),
        ({"encoder_hidden_states": torch.zeros(1, 6, 7)}, "text encoder"),
        ({"hidden_states": torch.zeros(1, 21, 64)}, "hidden_states"),
        ({"timestep": torch.tensor([700.0])}, "between 0 and 1"),
        ({"kv_cache_mode": "cached"}, "kv_cache_mode"),
        ({"kv_cache": QwenImage21KVCache(2), "kv_cache_mode": "cached"}, "has not filled"),
    ],
)
def test_wrong_inputs_are_named(ours, change, message):
    with pytest.raises(ValueError, match=message):
        ours.transformer(**inputs(**change))


REFUSED = {
    "training": lambda model: model.train(),
    "any training": lambda model: model.enable_gradient_checkpointing(),
    "gradients": lambda model: model(**inputs(hidden_states=torch.zeros(1, 20, 64, requires_grad=True))),
    "save_pretrained": lambda model: model.save_pretrained("nowhere"),
    "attention processor": lambda model: model.set_attn_processor(QwenImage21AttnProcessor()),
    "set_attention_backend": lambda model: model.set_attention_backend("native"),
    "step cache": lambda model: model.enable_cache(FirstBlockCacheConfig()),
    "transformer_blocks": lambda model: list(model.transformer_blocks),
    "ip_adapter_masks": lambda model: model(**inputs(attention_kwargs={"ip_adapter_masks": None})),
    "to torch.float16": lambda model: model.half(),
    "to torch.bfloat16": lambda model: model.to(torch.bfloat16),
    "latents in torch.float16": lambda model: model(**inputs(hidden_states=torch.zeros(1, 20, 64).half())),
    "meta": lambda model: model.to("meta"),
    "offload_to_disk_path": lambda model: model.enable_group_offload("cpu", offload_to_disk_path="nowhere"),
    "torch.compile": lambda model: torch.compile(model, backend="eager")(**inputs()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_it_cannot_do_is_refused_by_name(ours, name):
    with pytest.raises(RuntimeError, match=f"QuickDiT.*{name}"):
        REFUSED[name](ours.transformer)
    assert ours.transformer.dtype == torch.float32 and not ours.transformer.training


@pytest.mark.slow
def test_without_diffusers_it_imports_and_says_what_to_install(elsewhere):
    script = """
import sys
from importlib import metadata
sys.modules["diffusers"], version = None, metadata.version
metadata.version = lambda name: version("absent" if name == "diffusers" else name)
from quickdit.pipeline import load_transformer
load_transformer("x")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, **elsewhere)
    assert result.stderr.strip().endswith(f'"{sys.executable}" -m pip install "diffusers>=0.43"')
