"""What ComfyUI 0.30 lacks for Qwen-Image-2.1, and what other people's nodes do to a model."""

import gc
import json
import logging
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import comfy.latent_formats
import comfy.model_base
import comfy.model_management
import comfy.sd
import comfy.supported_models
import torch
from comfy.patcher_extension import WrappersMP

from .plugin import our_module
from .registry import node

SOUND, STOCK_LOADER = {}, comfy.sd.load_diffusion_model
KEPT_PATCH = ("diff", (torch.eye(64, 256),))


class LatentFormat(comfy.latent_formats.LatentFormat):
    latent_channels = 64
    spacial_downscale_ratio = 16


# On a newer ComfyUI too, so that the tests' expected values need no latent statistics.
comfy.latent_formats.QwenImage21 = LatentFormat


@node("CONDITIONING", seed="INT", tokens="INT", width="INT", references="STRING", slots="STRING", run="INT")
def StandInTextEncode(seed, tokens, width, references, slots, run):
    generator = torch.Generator().manual_seed(seed)
    context, extras = torch.randn(1, tokens, width, generator=generator), {}
    if sizes := json.loads(references):
        extras["reference_latents"] = [torch.randn(1, 64, *size, generator=generator) for size in sizes]
        extras["image_slots"] = json.loads(slots)
    return [[context, extras]]


def _cannot_open(*_args, **_kwargs):
    raise RuntimeError("an unknown model")


@node("STRING", has_latent_format="BOOLEAN", launch_problem="STRING", stock_opens="BOOLEAN")
def StandInMachine(has_latent_format, launch_problem, stock_opens):
    """Makes this ComfyUI look older, or its GPU unfit for the kernels."""
    comfy.sd.load_diffusion_model = STOCK_LOADER if stock_opens else _cannot_open
    comfy.latent_formats.QwenImage21 = LatentFormat
    if not has_latent_format:
        del comfy.latent_formats.QwenImage21
    our_module("nodes.open_model").launch_problem = lambda device: launch_problem or None
    return ""


@node("STRING", operation="STRING")
def StandInBreak(operation):
    """Makes a GEMM or attention give zeros, for models that are opened from now on. No name fixes it."""
    module = our_module("kernels.operations")
    for name, sound in SOUND.setdefault("makers", {name: getattr(module, name) for name in ("fused", "twins")}).items():
        fault = {operation: lambda *operands: operands[3 if operation == "attend" else 4].zero_()} if operation else {}
        setattr(module, name, cache(lambda tuning, sound=sound, fault=fault: replace(sound(tuning), **fault)))
    return ""


@node("STRING", path="STRING")
def StandInCatalog(path):
    catalog = our_module("engine.hub.catalog")
    catalog.DATA = Path(path) if path else Path(catalog.__file__).with_name("catalog.json")
    catalog._data.cache_clear()
    return ""


def _log_opened_models(event, arguments):
    if event == "open" and "diffusion_models" in str(arguments[0]):
        logging.info("a model file is opened: %s", arguments[0])


sys.addaudithook(_log_opened_models)


@node("STRING", model="MODEL", run="INT")
def StandInDescribe(model, run):
    logging.info("model class: %s, %d bytes loaded", type(model.model).__name__, model.loaded_size())
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and not x.is_meta]
    logging.info("%d bytes of tensors", sum(tensor.nbytes for tensor in tensors))
    return ""


@node("STRING", model="MODEL", run="INT")
def StandInExpectQwen(model, run):
    """What ComfyUI and other plugins expect of a Qwen-Image-2.1 model."""
    base = model.model
    classes = {
        comfy.model_base: base,
        comfy.supported_models: base.model_config,
        comfy.latent_formats: base.latent_format,
    }
    assert not (wrong := [type(its) for module, its in classes.items() if not isinstance(its, module.QwenImage21)]), (
        wrong
    )
    # ComfyUI itself asks this only under dynamic VRAM, which our patcher does not use.
    assert base.get_writable_model({}, [1, 64, 2, 2], model.model_options, model.load_device) is None
    return ""


@node("STRING", model="MODEL", run="INT")
def StandInCallModel(model, run):
    """Without a sampler, and so without `pre_run` or `cleanup`."""
    comfy.model_management.load_models_gpu([model])
    x, context = (
        torch.randn(shape, generator=torch.manual_seed(0)).to(model.load_device)
        for shape in [(1, 64, 2, 2), (1, 3, 48)]
    )
    logging.info("velocity %s", model.model.apply_model(x, x.new_ones(1), c_crossattn=context).sum().item())
    return ""


def _observing(denoiser, name, observe):
    """A sampling wrapper that routes one of the denoiser's operations through `observe` for one job."""

    def wrapper(sample, *args, **kwargs):
        ops = denoiser.ops
        denoiser.ops = replace(ops, **{name: lambda *operands: observe(getattr(ops, name), *operands)})
        try:
            return sample(*args, **kwargs)
        finally:
            denoiser.ops = ops

    return wrapper


@node("MODEL", model="MODEL", kind="STRING")
def StandInPatch(model, kind):
    model, calls = model.clone(), []

    def log_rows(operation, q, *operands):
        logging.info("RoPE on %d rows", len(q))
        operation(q, *operands)

    def nan_from_the_fifth_call(operation, *operands):
        operation(*operands)
        calls.append(None)
        if len(calls) >= 5:
            operands[3][0, 0, 0] = torch.nan

    def fail(*_):
        raise RuntimeError("a planted fault")

    def exhaust_memory(operation, *operands):
        calls.append(None)
        if len(calls) == 3:
            if operands[3].is_cuda:
                operands[3].new_empty(2**40)
            raise torch.OutOfMemoryError
        operation(*operands)

    def short_of_memory(sample, *args, **kwargs):
        model.partially_unload(torch.device("cpu"), model.model_size() - 3_000_000)
        model.pre_run()
        return sample(*args, **kwargs)

    def double_velocity(forward, x, timestep, context, ref_latents, image_slots, transformer_options, **more):
        return 2 * forward(x, timestep, context, ref_latents, image_slots, transformer_options, **more)

    def with_control(apply, call):
        return apply(call["input"], call["timestep"], **call["c"] | {"control": {"input": [call["input"]]}})

    def observe(name, observer):
        model.add_wrapper(WrappersMP.OUTER_SAMPLE, _observing(model.model.denoiser, name, observer))

    zeros = torch.zeros(64, 256)
    {
        "log rows": lambda: observe("norm_rope_", log_rows),
        "nan": lambda: observe("attend", nan_from_the_fifth_call),
        "nan in prefill": lambda: observe("quantize_keys", lambda operation, k, v: operation(k, v * torch.nan)),
        "raise": lambda: observe("quantize_keys", fail),
        "short of memory": lambda: model.add_wrapper(WrappersMP.SAMPLER_SAMPLE, short_of_memory),
        "double velocity": lambda: model.add_wrapper(WrappersMP.DIFFUSION_MODEL, double_velocity),
        "control": lambda: model.set_model_unet_function_wrapper(with_control),
        "double block": lambda: model.set_model_patch_replace(fail, "dit", "double_block", 0),
        "out of memory": lambda: observe("attend", exhaust_memory),
        "object patch": lambda: model.add_object_patch("diffusion_model.transformer_blocks.0.attn.forward", fail),
        "weight wrapper": lambda: model.add_weight_wrapper("diffusion_model.img_in.weight", fail),
        "merge": lambda: model.add_patches({"diffusion_model.proj_out.weight": [(zeros, lambda w, **_: w)]}, 0.5, 0.5),
    }[kind]()
    return model


@node("MODEL", model="MODEL", starts="STRING", strength="FLOAT", model_strength="FLOAT")
def StandInPatchRows(model, starts, strength, model_strength):
    """Patches 64 rows of each layer from its start, as a node that keeps its patch from one job to the next."""
    model = model.clone()
    keys = [(f"diffusion_model.{layer}.weight", (0, start, 64)) for layer, start in json.loads(starts).items()]
    model.add_patches(dict.fromkeys(keys, KEPT_PATCH), strength, model_strength)
    return model
