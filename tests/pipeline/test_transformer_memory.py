"""The prefixes that our transformer keeps between calls, and how it shares VRAM with the pipeline's other models."""

import gc
from unittest.mock import Mock

import pytest
import torch
from accelerate import cpu_offload
from diffusers.hooks import apply_group_offloading
from PIL import Image

from quickdit.engine.qwen_image21.config import Config
from quickdit.pipeline import lasting_model, load_transformer
from quickdit.pipeline.renderer import what_runs
from quickdit.tests.support.devices import DEVICE, needs_gpu
from quickdit.tests.support.oracle import CONTEXT_DIM
from quickdit.tests.support.random_weights import random_weights
from quickdit.tests.support.tiny_pipeline import draw, open_pipeline

CFG = {"negative_prompt": "dark", "true_cfg_scale": 2.0}
EDIT = {"image": Image.new("RGB", (64, 64), "red"), **CFG}


@pytest.fixture
def pipe(tiny_pipeline):
    transformer = load_transformer(tiny_pipeline / "transformer", "int8" if DEVICE.type == "cuda" else "exact")
    return open_pipeline(tiny_pipeline, transformer=transformer, dtype=transformer.dtype).to(DEVICE)


def cache_of(pipe):
    return pipe.transformer._model.cache


def weights_of(pipe):
    return pipe.transformer._denoiser.weights


def latents(pipe, *prompt, **options):
    return draw(pipe, *prompt, **{"output_type": "latent", "num_inference_steps": 2} | options)


@pytest.mark.parametrize("use_kv_cache", [True, False])
def test_a_prompt_is_computed_once(pipe, use_kv_cache):
    first = latents(pipe, use_kv_cache=use_kv_cache, **CFG)
    assert cache_of(pipe).prefills == 2
    latents(pipe, width=128, num_images_per_prompt=2, use_kv_cache=use_kv_cache)
    assert torch.equal(latents(pipe, **CFG), first) and cache_of(pipe).prefills == 2


def test_many_prompts_keep_memory_flat(pipe):
    def kept_after(count):
        for _ in range(count):
            embeddings = torch.randn(1, 8, CONTEXT_DIM).to(DEVICE, pipe.dtype)
            latents(pipe, None, prompt_embeds=embeddings, height=32, width=32)
        return cache_of(pipe).nbytes

    assert 0 < kept_after(20) == kept_after(5)
    assert not pipe.transformer._prefixes and not pipe.transformer._model._held
    cache_of(pipe).budget = budget = kept_after(0) // 4
    assert 0 < kept_after(1) <= budget


def pretend_vram(pipe, nbytes):
    """For weights and prefixes, on a card that only counts bytes."""
    model = pipe.transformer._model
    model._spare_bytes = lambda tokens: nbytes - weights_of(pipe).resident_bytes - model.cache.resident_bytes


def test_each_call_fits_the_vram_that_is_free_then(pipe):
    expected, weights = latents(pipe, **EDIT), weights_of(pipe)
    for nbytes, resident in [(0, 0), (2 * weights.nbytes, weights.nbytes), (0, 0)]:
        pretend_vram(pipe, nbytes)
        assert torch.equal(latents(pipe, **EDIT), expected)
        assert weights.resident_bytes == resident
    assert cache_of(pipe).prefills == 2


@pytest.mark.parametrize("options", [{}, {"use_kv_cache": False}, {"num_images_per_prompt": 6}], ids=str)
def test_short_prompts_stay_when_weights_stream_and_no_step_plans_anew(options, tiny_pipeline, saved, monkeypatch):
    """From a card where the weights just fit beside the shorter prompt, down."""
    config = Config(6, 256, 256, CONTEXT_DIM)
    path = saved({key: x.cpu() for key, x in random_weights(config, False, DEVICE).items()})
    transformer = load_transformer(path, "exact", dtype=torch.float32)
    pipe, seen = open_pipeline(tiny_pipeline, transformer=transformer).to(DEVICE), []
    monkeypatch.setattr(torch.cuda, "empty_cache", emptied := Mock())

    def look(*_):
        streamed = sum(entry.key_segments.streamed_bytes for entry in cache_of(pipe)._entries)
        seen.append((weights_of(pipe).streamed_bytes, streamed, emptied.call_count))
        return {}

    longer_negative = CFG | {"negative_prompt": "blurred " * 8}
    block, shorter = weights_of(pipe)._sizes[-1], sum(transformer._denoiser.key_segment_sizes(24, "exact"))
    for less in range(0, block, block // 6):
        pretend_vram(pipe, weights_of(pipe).nbytes + shorter - less)
        latents(pipe, "a", num_inference_steps=3, callback_on_step_end=look, **longer_negative, **options)
        assert seen[-2] == seen[-1] and not (seen[-1][0] and seen[-1][1])
    assert seen[-1][0]


def test_idle_prefixes_leave_room_for_the_other_models(pipe):
    for free, stays in [(2 * lasting_model.HEADROOM, True), (lasting_model.HEADROOM, False)]:
        pretend_vram(pipe, weights_of(pipe).nbytes + free)
        latents(pipe)
        assert bool(cache_of(pipe).resident_bytes) == stays
    assert cache_of(pipe).prefills == 1


def test_vram_can_be_freed_between_calls_and_between_steps(pipe):
    expected, weights = latents(pipe, **EDIT), weights_of(pipe)

    def free(*_):
        assert weights.resident_bytes == weights.nbytes
        pipe.transformer._model.free_vram()
        assert weights.resident_bytes == cache_of(pipe).resident_bytes == 0
        return {}

    free()
    assert torch.equal(latents(pipe, callback_on_step_end=free, **EDIT), expected)
    assert cache_of(pipe).prefills == 2


STREAM = {"use_stream": DEVICE.type == "cuda"}
OFFLOADING = {
    "model": lambda pipe: pipe.enable_model_cpu_offload(device=DEVICE.type),
    "sequential": lambda pipe: pipe.enable_sequential_cpu_offload(),
    "sequential, of the transformer": lambda pipe: cpu_offload(pipe.transformer, DEVICE),
    "leaves": lambda pipe: pipe.enable_group_offload(
        DEVICE, offload_type="leaf_level", exclude_modules="vae", **STREAM
    ),
    "blocks": lambda pipe: pipe.enable_group_offload(DEVICE, num_blocks_per_group=1, exclude_modules="vae"),
    "text encoder": lambda pipe: apply_group_offloading(pipe.text_encoder, DEVICE, offload_type="leaf_level"),
}


@pytest.mark.parametrize("kind", [pytest.param(x, marks=[needs_gpu] * (x == "sequential")) for x in OFFLOADING])
def test_diffusers_offloading_gives_the_same_picture(pipe, kind, caplog):
    expected = draw(pipe, num_inference_steps=2, **CFG)
    OFFLOADING[kind](pipe)
    for _ in range(2):
        assert torch.equal(draw(pipe, num_inference_steps=2, **CFG).to(expected), expected)
    stays = kind == "text encoder" or (kind == "model" and DEVICE.type == "cpu")
    assert bool(weights_of(pipe).resident_bytes) == stays
    assert cache_of(pipe).prefills == 2 and "short of VRAM" not in caplog.text


@needs_gpu
def test_to_cpu_frees_the_vram_and_the_next_call_is_the_same(pipe):
    expected, ran = latents(pipe, **EDIT), what_runs(pipe.transformer._denoiser)
    gc.collect()
    held, before = weights_of(pipe).nbytes + cache_of(pipe).resident_bytes, torch.cuda.memory_allocated()
    assert pipe.transformer.to("cpu").device.type == "cpu"
    assert before - torch.cuda.memory_allocated() >= 0.95 * held
    assert torch.equal(latents(pipe, **EDIT), expected)
    assert what_runs(pipe.transformer._denoiser) == ran and weights_of(pipe).resident_bytes == weights_of(pipe).nbytes


@needs_gpu
def test_a_model_loaded_for_the_cpu_moves_to_the_gpu(tiny_pipeline):
    pipe = open_pipeline(
        tiny_pipeline, transformer=load_transformer(tiny_pipeline / "transformer", "exact", device="cpu")
    )
    expected = latents(pipe)
    torch.testing.assert_close(latents(pipe.to(DEVICE)).cpu(), expected, atol=1e-2, rtol=0)
    assert what_runs(pipe.transformer._denoiser)["device"] == torch.cuda.get_device_name(DEVICE)
