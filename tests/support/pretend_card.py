"""ComfyUI's real memory manager and our real patcher, at the real model's size, on a card that only counts bytes.

A process of its own. It takes a JSON list of scenarios, and prints what each of their jobs was left with.
"""

# ruff: noqa: E402
import contextlib
import json
import logging
import os
import sys
from types import SimpleNamespace

import torch

sys.path.insert(0, os.environ["COMFYUI_PATH"])
sys.modules["server"] = SimpleNamespace(PromptServer=None)
import comfy.cli_args

comfy.cli_args.args.cpu = True
import comfy.model_management as management
from comfy.sampler_helpers import estimate_memory

import quickdit.tests.support.stand_ins  # noqa: F401 (before our nodes, which pick their base classes)
from quickdit.engine.formats import DEFAULT
from quickdit.engine.memory import offloading
from quickdit.engine.memory import weights as offloaded_weights
from quickdit.engine.qwen_image21 import memory
from quickdit.engine.qwen_image21.config import Config
from quickdit.engine.qwen_image21.denoiser import Denoiser
from quickdit.engine.selection import Selection
from quickdit.kernels.gpu import TUNINGS
from quickdit.kernels.operations import fused
from quickdit.nodes.qwen_image21 import model, prefix_cache
from quickdit.nodes.qwen_image21.memory import ComfyUIRam
from quickdit.nodes.qwen_image21.patcher import QuickDiTPatcher

GIB, CARD, TUNING = 2**30, torch.device("meta"), TUNINGS[89]


def model_on(free_gib):
    source = SimpleNamespace(
        part_sizes=lambda: memory.part_sizes(Config(), DEFAULT, torch.bfloat16, TUNING),
        workspace_bytes=lambda edited: 0.6 * GIB,
        build=lambda parts, *_: ((part, "weights") for part in parts),
    )
    weights = offloaded_weights.OffloadedWeights(source, CARD, ComfyUIRam())
    denoiser = Denoiser(Config(), weights, fused(TUNING), Selection(DEFAULT, "8bit", "", []), torch.bfloat16)
    denoiser.prefill = lambda prompt, attending, blocks, on_block: [blocks.put(i, "keys") for i in range(len(blocks))]
    denoiser.target_rope, denoiser.step = lambda prompt: None, lambda prefix, latent, *_: latent
    patcher = QuickDiTPatcher(model.QuickDiTModel(denoiser), CARD, torch.device("cpu"))

    def get_free_memory(device=CARD, torch_free_too=False):
        free = 64 * GIB if device.type == "cpu" else free_gib * GIB - patcher.loaded_size()
        return (free, 0) if torch_free_too else free

    management.get_free_memory = get_free_memory
    management.current_loaded_models.clear()
    return patcher


def job(patcher, references=0, side=64, prompts=1, cache="auto", controlnet=False, evict=False):
    options = {prefix_cache.OPTION: {"device": cache}, "patches": {"post_input": [print] * controlnet}}
    pictures, texts = [torch.zeros(1, 64, 64, 64)] * references, [torch.full((1, 200, 4096), i) for i in (1.0, 2.0)]
    conds = {str(i): [{"cross_attn": text, "reference_latents": pictures}] for i, text in enumerate(texts[:prompts])}

    def load(patcher, *shapes, model_options):
        wanted, least = estimate_memory(patcher, *shapes)
        management.load_models_gpu([patcher], memory_required=wanted, minimum_memory_required=least)

    model.prepare_job(load, patcher, [1, 64, side, side], conds, model_options={"transformer_options": options})
    patcher.pre_run()
    module, weights = patcher.model.diffusion_model, patcher.model.denoiser.weights
    if controlnet:
        management.load_models_gpu(management.loaded_models(only_currently_used=True))
    for sigma in [] if controlnet else [1.0, 0.5]:
        for text in texts[:prompts]:
            module(torch.zeros(1, 64, side, side), torch.tensor([sigma]), text, pictures, [], dict(options))
    slots = weights.slot_bytes + max((entry.key_segments.slot_bytes for entry in module.cache._entries), default=0)
    sizes = {"weights": weights.resident_bytes, "prefix": module.cache.resident_bytes}
    sizes["free"] = management.get_free_memory() - slots
    result = {name: size / GIB for name, size in sizes.items()} | {"prefills": module.cache.prefills}
    patcher.cleanup()
    if evict:
        management.free_memory(1e30, CARD)
    return result


def run(free_gib, jobs, reserve_gib=0.4, state="NORMAL_VRAM"):
    management.vram_state, management.EXTRA_RESERVED_VRAM = management.VRAMState[state], reserve_gib * GIB
    patcher = model_on(free_gib)
    return [job(patcher, **options) for options in jobs]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    management.MIN_WEIGHT_MEMORY_RATIO, management.soft_empty_cache = 0, lambda *_, **__: None  # the first as on NVIDIA
    model.QuickDiTModel.to, offloaded_weights.running_on = lambda self, *_: self, contextlib.nullcontext
    offloading.CpuCopy = lambda *_: SimpleNamespace(is_page_locked=True, try_to_page_lock=lambda *_: None)
    offloading.OffloadedBlocks.fetch, prefix_cache.cache_budget = lambda *_: "part", lambda: 16 * GIB
    print(json.dumps({name: run(**scenario) for name, scenario in json.loads(sys.argv[1]).items()}))
