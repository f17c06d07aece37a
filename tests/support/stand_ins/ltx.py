"""Inputs for the tiny LTX model, and what happens to a model while it samples."""

import gc
import logging
import weakref
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import comfy.memory_management
import comfy.model_management
import torch
from comfy.nested_tensor import NestedTensor
from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_lt import LTXVAddGuide
from comfy_extras.nodes_torch_compile import skip_torch_compile_dict

from .plugin import our_module
from .registry import node


@node("LATENT", frames="INT", side="INT")
def StandInLtxLatent(frames, side):
    return {"samples": NestedTensor([torch.zeros(1, 128, frames, side, side), torch.zeros(1, 8, 20, 16)])}


@node("CONDITIONING", conditioning="CONDITIONING", strength="FLOAT")
def StandInLtxGuide(conditioning, strength):
    """ComfyUI's own LTXVAddGuide with a VAE that gives zeros. The guide is the last of 3 frames of 4 x 4."""
    vae = SimpleNamespace(downscale_index_formula=(8, 32, 32), encode=lambda _: torch.zeros(1, 128, 1, 4, 4))
    latent, picture = {"samples": torch.zeros(1, 128, 2, 4, 4)}, torch.zeros(1, 128, 128, 3)
    return LTXVAddGuide.execute(conditioning, conditioning, vae, latent, picture, 0, strength)[0]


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


def _mlp_linears(model):
    layers = model.model.diffusion_model.transformer_blocks.named_modules()
    return {name: layer for name, layer in layers if name.endswith((".ff.net.0.proj", ".ff.net.2"))}


def _while_sampling(model, change):
    """`change` gets the loaded MODEL, and a stack on which to put what undoes it."""

    def changed(sample, *args, **kwargs):
        with ExitStack() as stack:
            change(args[0].model_patcher, stack)
            return sample(*args, **kwargs)

    model = model.clone()
    model.add_wrapper(WrappersMP.SAMPLER_SAMPLE, changed)
    return model


@node("MODEL", model="MODEL")
def StandInPrefetch(model):
    """The MLPs as dynamic VRAM leaves them when it has no room: a block's weights are copied to a buffer before it
    runs, and a LoRA is added there on each call. It logs each merge."""

    def add_lora(weight):
        logging.info("a LoRA is merged")
        return weight.add_(torch.eye(*weight.shape) / 2)

    def prefetch(layers, *_):
        for layer, tensors in layers.items():
            buffer = torch.empty(comfy.memory_management.vram_aligned_size(tensors), dtype=torch.uint8)
            comfy.model_management.cast_to_gathered(tensors, buffer)
            geometry = comfy.memory_management.tensors_to_geometries(tensors)
            state = {"signature": None, "resident": False, "needs_cast": False}
            layer._prefetch.update(state, xfer_dest=buffer, cast_geometry=geometry)

    def change(patcher, stack):
        layers = {layer: [layer.weight, layer.bias] for layer in _mlp_linears(patcher).values()}
        for layer in layers:
            state = {"_v": None, "_prefetch": {}, "weight_lowvram_function": add_lora, "seed_key": "layer"}
            stack.enter_context(patch.dict(vars(layer), state, comfy_cast_weights=True))
            stack.enter_context(patch.dict(layer._parameters, weight=layer.weight.to("meta")))
        stack.enter_context(patch.object(comfy.model_management, "is_device_cpu", lambda device: False))
        stack.enter_context(patcher.model.diffusion_model.register_forward_pre_hook(partial(prefetch, layers)))

    return _while_sampling(model, change)


@node("MODEL", model="MODEL")
def StandInLogWeightPatches(model):
    def logged(weight):
        logging.info("a LoRA is merged")
        return weight

    def change(patcher, stack):
        for layer in _mlp_linears(patcher).values():
            stack.enter_context(patch.dict(vars(layer), weight_function=[*layer.weight_function, logged]))

    return _while_sampling(model, change)


@node("MODEL", model="MODEL", gain="FLOAT")
def StandInHookMlps(model, gain):
    """Hooks that treat each row by its place in the clip."""

    def ramp(_layer, _inputs, output):
        return output * torch.linspace(0, gain, output.shape[1], device=output.device)[:, None]

    def change(patcher, stack):
        for layer in _mlp_linears(patcher).values():
            stack.enter_context(layer.register_forward_hook(ramp))

    return _while_sampling(model, change)


@node("MODEL", model="MODEL")
def StandInCompile(model):
    """TorchCompileModel, with a backend that traces but builds nothing."""
    torch.compiler.reset()
    model = model.clone()
    set_torch_compile_wrapper(model, "eager", {"guard_filter_fn": skip_torch_compile_dict})
    return model


@node("CONDITIONING", conditioning="CONDITIONING")
def StandInNanPrompt(conditioning):
    return [[text * torch.nan, options] for text, options in conditioning]


@node("STRING", level="INT", disable="INT")
def StandInLogLevel(level, disable):
    """`--verbose` sets the first, and some plugins the second."""
    logging.getLogger().setLevel(level)
    logging.disable(disable)
    return ""
