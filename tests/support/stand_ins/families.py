"""Tiny random models, built by ComfyUI's own classes, and inputs for them. `family_jobs.py` has their sizes."""

import json
import logging
import pkgutil
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import comfy.model_detection
import comfy.model_management
import comfy.supported_models
import torch
from comfy.ldm.lightricks.av_model import LTXAVModel
from comfy.nested_tensor import NestedTensor
from comfy.quant_ops import QuantizedTensor
from safetensors.torch import save_file

from .plugin import our_module
from .registry import node

Z_IMAGE_WIDTH, HEAD = 3840, 128
_card = ExitStack()
_full_size_detection, _older_ltx = comfy.model_detection.model_config_from_unet, LTXAVModel.__init__
_plain_hunyuan_video = comfy.supported_models.HunyuanVideo.get_model


def _detect(weights, prefix, *args, **kwargs):
    """ComfyUI knows Z-Image and the older Qwen-Image at one width only. This lets every loader open narrow ones."""
    text_in = weights.get(key := f"{prefix}cap_embedder.1.weight")
    if text_in is not None and f"{prefix}cap_pad_token" in weights:
        widened = weights | {key: torch.empty(Z_IMAGE_WIDTH, text_in.shape[1], device="meta")}
        config, heads = _full_size_detection(widened, prefix, *args, **kwargs), len(text_in) // HEAD
        if config is not None:
            config.unet_config.update(dim=len(text_in), n_heads=heads, n_kv_heads=heads)
        return config
    config = _full_size_detection(weights, prefix, *args, **kwargs)
    if config is not None and config.unet_config.get("image_model") == "qwen_image":
        width, text_width = len(weights[f"{prefix}img_in.weight"]), len(weights[f"{prefix}txt_norm.weight"])
        config.unet_config.update(num_attention_heads=width // HEAD, joint_attention_dim=text_width)
    return config


def _build_ltx(model, *args, **config):
    """LTX-2.5's video MLPs have no biases, which ComfyUI 0.30 cannot build."""
    _older_ltx(model, *args, **config)
    for block in () if config.get("ff_bias", True) else model.transformer_blocks:
        block.ff.net[0].proj.bias = block.ff.net[2].bias = None


def _build_hunyuan_video(config, weights, *args, **kwargs):
    """It looks for the key `v_pred` where SDXL does, which is too large for a test."""
    logging.info("v-prediction: %s", "v_pred" in weights)
    return _plain_hunyuan_video(config, weights, *args, **kwargs)


comfy.model_detection.model_config_from_unet, LTXAVModel.__init__ = _detect, _build_ltx
comfy.supported_models.HunyuanVideo.get_model = _build_hunyuan_video


@node("STRING", path="STRING", module="STRING", config="STRING", metadata="STRING")
def StandInWriteModel(path, module, config, metadata):
    generator, weights = torch.Generator().manual_seed(3), {}
    for key, tensor in pkgutil.resolve_name(module)(**json.loads(config), operations=torch.nn).state_dict().items():
        spread = torch.randn(tensor.shape, generator=generator)
        if key.endswith(".weight"):
            weights[key] = spread * tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.3 * spread + 1
        else:
            weights[key] = 0.3 * spread
    save_file({key: x.bfloat16() for key, x in weights.items()}, path, json.loads(metadata) or None)
    return ""


@node("LATENT", shapes="STRING")
def StandInLatent(shapes):
    parts = [torch.zeros(shape) for shape in json.loads(shapes)]
    return {"samples": NestedTensor(parts) if len(parts) > 1 else parts[0]}


@node("CONDITIONING", conditioning="CONDITIONING", shapes="STRING")
def StandInMoreConditions(conditioning, shapes):
    """Random tensors of these shapes, under these names."""
    generator = torch.Generator().manual_seed(4)
    more = {name: torch.randn(shape, generator=generator) for name, shape in json.loads(shapes).items()}
    if "clip_vision_output" in more:
        more["clip_vision_output"] = SimpleNamespace(penultimate_hidden_states=more["clip_vision_output"])
    return [[text, options | more] for text, options in conditioning]


@node("STRING", module="STRING", config="STRING", run="INT")
def StandInShapes(module, config, run):
    """Logs the tensors of a model that is too large to write."""
    model = pkgutil.resolve_name(module)(**json.loads(config), operations=torch.nn, device="meta")
    logging.info("shapes: %s", json.dumps({key: x.shape for key, x in model.state_dict().items()}))
    return ""


@node("STRING", model="MODEL", run="INT")
def StandInQuantizedLayers(model, run):
    """Logs each layer that is not float, with its precision, or else with ComfyUI's name for its layout."""
    layers, as_ours = {}, our_module("nodes.any_model.quantized_tensor").from_comfyui_tensor
    for name, layer in model.model.diffusion_model.named_modules():
        if isinstance(weight := getattr(layer, "weight", None), QuantizedTensor):
            layers[name] = getattr(as_ours(weight), "NAME", weight._layout_cls)
    logging.info("quantized layers: %s", json.dumps(layers))
    return ""


@node("STRING", dtypes="STRING", faulty="STRING")
def StandInCardDtypes(dtypes, faulty):
    """ComfyUI picks each model's dtype as on a card that has these. With none, it is as it was started.

    faulty: the dtype in which every self-check fails.
    """
    _card.close()
    management = comfy.model_management
    if dtypes:
        _card.enter_context(patch.object(management.args, "fp32_unet", False))
        _card.enter_context(patch.object(management, "extended_fp16_support", lambda: True))
        _card.enter_context(patch.object(management, "should_use_fp16", lambda *_, **__: "fp16" in dtypes))
        _card.enter_context(patch.object(management, "should_use_bf16", lambda *_, **__: "bf16" in dtypes))
    if faulty:
        faults = {getattr(torch, faulty): f"a kernel is wrong in {faulty}"}
        selection = our_module("engine.selection")
        _card.enter_context(patch.object(selection, "fault_of", lambda _ops, _device, check: faults.get(check.dtype)))
    return ""
