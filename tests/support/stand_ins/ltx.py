"""A tiny audio-and-video LTX model, built by ComfyUI's own class, and inputs for it."""

import gc
import json
import logging
import weakref
from types import SimpleNamespace
from unittest.mock import patch

import torch
from comfy.ldm.lightricks.av_model import LTXAVModel
from comfy.nested_tensor import NestedTensor
from comfy.patcher_extension import WrappersMP
from safetensors.torch import save_file

from .plugin import our_module
from .registry import node

CONFIG = {
    "num_layers": 2,
    "num_attention_heads": 2,
    "attention_head_dim": 128,
    "cross_attention_dim": 256,
    "audio_num_attention_heads": 4,
    "audio_attention_head_dim": 64,
    "audio_cross_attention_dim": 256,
    "caption_channels": 32,
    "connector_num_attention_heads": 2,
    "connector_attention_head_dim": 16,
    "apply_gated_attention": True,
    "cross_attention_adaln": True,
    "rope_type": "split",
    "use_middle_indices_grid": True,
}


@node("STRING", path="STRING")
def StandInWriteLtx(path):
    generator, weights = torch.Generator().manual_seed(3), {}
    layers = SimpleNamespace(Linear=torch.nn.Linear, RMSNorm=torch.nn.RMSNorm, LayerNorm=torch.nn.LayerNorm)
    for key, tensor in LTXAVModel(**CONFIG, operations=layers).named_parameters():
        spread = torch.randn(tensor.shape, generator=generator)
        is_matrix = key.endswith(".weight") and tensor.ndim == 2
        weights[key] = spread * tensor.shape[1] ** -0.5 if is_matrix else 0.3 * spread + key.endswith("_norm.weight")
    save_file({key: x.bfloat16() for key, x in weights.items()}, path, {"config": json.dumps({"transformer": CONFIG})})
    return ""


@node("LATENT", frames="INT", side="INT")
def StandInLtxLatent(frames, side):
    return {"samples": NestedTensor([torch.zeros(1, 128, frames, side, side), torch.zeros(1, 8, 20, 16)])}


@node("LATENT", samples="LATENT")
def StandInFlatten(samples):
    return {"samples": torch.cat([part.flatten() for part in samples["samples"].unbind()])}


@node("MODEL", model="MODEL")
def StandInOffload(model):
    """As when VRAM is short. Under dynamic VRAM the weights are paged in again as they are used."""

    def offloaded(sample, *args, **kwargs):
        patcher = args[0].model_patcher
        assert patcher.partially_unload(torch.device("cpu"), patcher.model_size()) or patcher.is_dynamic()
        return sample(*args, **kwargs)

    model = model.clone()
    model.add_wrapper(WrappersMP.SAMPLER_SAMPLE, offloaded)
    return model


@node("MODEL", model="MODEL", rows="INT")
def StandInChunkRows(model, rows):
    def in_small_chunks(sample, *args, **kwargs):
        with patch.object(our_module("engine.single_layers"), "CHUNK_ROWS", rows):
            return sample(*args, **kwargs)

    model = model.clone()
    model.add_wrapper(WrappersMP.SAMPLER_SAMPLE, in_small_chunks)
    return model


@node("STRING", model="MODEL")
def StandInDropCopy(model):
    """Opens the model again, and counts its layers that only the garbage collector could free."""
    opener, arguments = model.cached_patcher_init
    gc.disable()
    try:
        layers = weakref.WeakSet(opener(*arguments).model.diffusion_model.transformer_blocks.modules())
        logging.info("%d layers outlive the model", len(layers))
    finally:
        gc.enable()
    return ""
