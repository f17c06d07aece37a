"""The prefixes that our transformer keeps between calls, and how it shares VRAM with the pipeline's other models."""

import gc

import pytest
import torch
from accelerate import cpu_offload
from diffusers.hooks import apply_group_offloading
from PIL import Image

from quickdit.pipeline import lasting_model, load_transformer
from quickdit.pipeline.renderer import what_runs
from quickdit.tests.support.devices import DEVICE, needs_gpu
from quickdit.tests.support.oracle import CONTEXT_DIM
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
