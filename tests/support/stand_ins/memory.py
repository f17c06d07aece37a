"""The Cache node, and the models that QuickDiT shares a card with."""

import gc
import json
import logging
import sys
from contextlib import ExitStack
from unittest.mock import patch

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import torch
from comfy.patcher_extension import WrappersMP

from .plugin import our_module
from .registry import node

WIDTH = 4096


@node("MODEL", model="MODEL", device="STRING", dtype="STRING")
def StandInCache(model, device, dtype):
    model = model.clone()
    model.model_options["transformer_options"]["qwen_image21_cache"] = {"device": device, "dtype": dtype}
    return model


@node("MODEL", model="MODEL", limits="STRING")
def StandInLimits(model, limits):
    """For one job: the cache's `budget`, and the free `vram` and `ram` that it is told of, in bytes."""
    model, limits, prefix_cache = model.clone(), json.loads(limits), our_module("nodes.qwen_image21.prefix_cache")

    def limited(sample, *args, **kwargs):
        prefixes = model.model.diffusion_model.cache
        with ExitStack() as stack:
            if "budget" in limits:
                stack.enter_context(patch.object(prefixes, "budget", limits["budget"]))
            if "vram" in limits:
                stack.enter_context(
                    patch.object(prefixes, "_room", lambda *_: limits["vram"] - prefixes.resident_bytes)
                )
            if "ram" in limits:
                stack.enter_context(patch.object(prefix_cache, "available_ram", lambda: limits["ram"]))
            return sample(*args, **kwargs)

    model.add_wrapper(WrappersMP.OUTER_SAMPLE, limited)
    return model


@node("STRING", model="MODEL", run="INT")
def StandInMeasure(model, run):
    prefixes = model.model.diffusion_model.cache
    figures = {"cache": prefixes.nbytes, "resident": prefixes.resident_bytes, "size": model.model_size()}
    logging.info("measured %s", json.dumps(figures | {"loaded": model.loaded_size()}))
    return ""


@node("STRING", node_id="STRING")
def StandInEvictResult(node_id):
    """As ComfyUI's cache does when RAM is short."""
    (executor,) = (x for x in gc.get_objects() if type(x) is sys.modules["execution"].PromptExecutor)
    results = executor.caches.outputs
    del results.cache[results.cache_key_set.get_data_key(node_id)]
    return ""


@node("STRING", after="LATENT")
def StandInLastJob(after):
    """That part of the report, without the self-check of every other kernel."""
    logging.info("last job: %s", json.dumps(our_module("nodes.common.job_report").last_job))
    return ""


@node("LATENT", samples="LATENT")
def StandInEvict(samples):
    """As a VAE that needs the whole card."""
    comfy.model_management.free_memory(1e30, comfy.model_management.get_torch_device())
    return samples


@node("MODEL", gib="FLOAT")
def StandInOtherModel(gib):
    """As a text encoder of that size, on ComfyUI's own patcher: by default the one of dynamic VRAM."""
    count, layer = int(gib * 2**30) // (2 * WIDTH**2), comfy.ops.manual_cast.Linear
    layers = torch.nn.Sequential(*(layer(WIDTH, WIDTH, bias=False, dtype=torch.bfloat16) for _ in range(count)))
    layers.load_state_dict({f"{i}.weight": torch.eye(WIDTH, dtype=torch.bfloat16) for i in range(count)}, assign=True)
    comfy.model_management.archive_model_dtypes(layers)
    return comfy.model_patcher.CoreModelPatcher(layers, comfy.model_management.get_torch_device(), torch.device("cpu"))


@node("CONDITIONING", conditioning="CONDITIONING", other="MODEL")
def StandInRunOther(conditioning, other):
    comfy.model_management.load_models_gpu([other])
    x = torch.randn(8, WIDTH, dtype=torch.bfloat16, device=other.load_device)
    assert torch.equal(other.model(x), x)
    return conditioning
