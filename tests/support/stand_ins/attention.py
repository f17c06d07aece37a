"""Calls attention as ComfyUI's models do, through whatever override a MODEL carries."""

import copy
import json
import logging
from dataclasses import replace
from unittest.mock import patch

import comfy.model_management
import comfy.ops
import torch
from comfy.ldm.flux.layers import EmbedND, SingleStreamBlock
from comfy.ldm.krea2 import model as krea2
from comfy.ldm.lumina import model as lumina
from comfy.ldm.minimax import model as minimax
from comfy.ldm.modules.attention import attention_pytorch
from comfy.ldm.qwen_image import model as qwen_image
from comfy.ldm.wan import model as wan
from comfy.patcher_extension import CallbacksMP, WrappersMP

from .plugin import our_module
from .registry import node

BATCH, HEADS, QUERIES, KEYS = 2, 3, 70, 90
SLOT = "optimized_attention_override"


def _mask(kind, device):
    keep = torch.arange(KEYS, device=device) < torch.tensor([[40], [KEYS - 3]], device=device)
    additive = (keep.float() - 1) * torch.finfo(torch.float32).max
    return {
        "bool": keep[:, None],
        "additive": additive[:, None, None],
        "expanded": keep[:, None, None].expand(-1, HEADS, QUERIES, -1),
        "by head": keep[:, None, None] & (torch.arange(KEYS) > 9 * torch.arange(HEADS)[:, None, None]).to(device),
        "shared": additive[:1],
        "soft": (keep.float() - 1)[:, None, None],
        "nothing kept": torch.zeros_like(keep)[:, None],
        "causal": torch.ones(QUERIES, KEYS, dtype=torch.bool, device=device).tril(),
    }[kind]


def _log_error(out, expected, options):
    assert out.shape == expected.shape
    error, passed_on = (out - expected).norm() / expected.norm().clamp_min(1e-9), options[SLOT].calls.passed_on
    logging.info("error %.6f, passed on for %s", error, [*passed_on])
    passed_on.clear()


@node("STRING", model="MODEL", call="STRING")
def StandInAttend(model, call):
    options, device = json.loads(call), comfy.model_management.get_torch_device()
    head_dim, key_heads = options.pop("head_dim", 64), options.pop("key_heads", HEADS)
    sizes = [(options.pop("queries", QUERIES), HEADS), (KEYS, key_heads), (KEYS, key_heads)]
    tensors = [torch.randn(BATCH, *size, head_dim, device=device) for size in sizes]
    tensors = [x.transpose(1, 2) if options.get("skip_reshape") else x.flatten(2) for x in tensors]
    mask = _mask(options.pop("mask"), device) if "mask" in options else None
    transformer_options = model.model_options["transformer_options"]
    override = our_module("nodes.common.attention_override")
    ops = override.operations_for(device)
    if "gpu_min_tokens" in options:
        ops = replace(ops, tuning=replace(ops.tuning, min_tokens=options.pop("gpu_min_tokens")))
    with patch.object(override, "operations_for", lambda _: ops):
        out = attention_pytorch(*tensors, HEADS, mask, transformer_options=transformer_options, **options)
    _log_error(out, attention_pytorch(*tensors, HEADS, mask, **options), transformer_options)
    return ""


@node("MODEL", model="MODEL")
def StandInOtherOverride(model):
    def override(original, *args, **kwargs):
        logging.info("the other override is called")
        return original(*args, **kwargs)

    model = model.clone()
    model.model_options["transformer_options"][SLOT] = override
    return model


@node("MODEL", model="MODEL", declines_to="STRING")
def StandInSparseAttention(model, declines_to):
    """Takes self-attention, where it gives the exact result. Model Sparse Attention declines to the `previous`
    override, and puts itself on top again at every step. Simpler plugins decline to the `original` function."""
    installed = set()

    def install(options):
        if (previous := options.get(SLOT)) in installed:
            return

        def override(original, q, k, v, heads, **kwargs):
            if q.shape == k.shape:
                logging.info("the sparse override takes a call")
                return attention_pytorch(q, k, v, heads, **kwargs)
            if previous and declines_to == "previous":
                return previous(original, q, k, v, heads, **kwargs)
            return original(q, k, v, heads, **kwargs)

        installed.add(override)
        options[SLOT] = override

    model = model.clone()
    install(model.model_options["transformer_options"])
    if declines_to == "previous":
        model.add_callback(CallbacksMP.ON_PREPARE_STATE, lambda _model, _t, its: install(its["transformer_options"]))
    return model


@node("MODEL", model="MODEL", takes_containers="BOOLEAN")
def StandInAttentionBackend(model, takes_containers):
    """As Model Attention Backend and KJNodes' Sage Attention, it never declines. A newer ComfyUI prefers an override's
    `container_function`, so the wrapper here does too."""

    def backend(*args, **kwargs):
        logging.info("the backend takes a call")
        return attention_pytorch(*args, **kwargs)

    def override(_original, *args, **kwargs):
        assert not takes_containers
        return backend(*args, **kwargs)

    def with_containers(forward, *args, **kwargs):
        (options,) = [x for x in (*args, *kwargs.values()) if isinstance(x, dict) and SLOT in x]
        options[SLOT] = lambda _original, *args, call=options[SLOT].container_function, **more: call(*args, **more)
        return forward(*args, **kwargs)

    model = model.clone()
    model.model_options["transformer_options"][SLOT] = override
    if takes_containers:
        override.container_function = backend
        model.add_wrapper(WrappersMP.DIFFUSION_MODEL, with_containers)
    return model


def _attention_of(family, device):
    """ComfyUI's own module, with the real model's head size and grouping, and a call of it."""
    settings = {"operations": comfy.ops.disable_weight_init, "device": device, "dtype": torch.float32}
    x, text = (torch.randn(BATCH, tokens, 512, device=device) for tokens in (QUERIES, 9))
    rope = EmbedND(128, 10000, [32, 48, 48])(torch.randn(BATCH, QUERIES, 3, device=device))
    if family == "MiniMax H3":
        return minimax.Attention(512, 4, 128, 1e-6, **settings), (x[0],), {}
    if family == "Z-Image":
        return lumina.JointAttention(512, 4, 4, True, operation_settings=settings), (x, None, rope.movedim(1, 2)), {}
    if family == "Wan":
        return wan.WanSelfAttention(512, 4, operation_settings=settings), (x, rope.movedim(1, 2)), {}
    if family == "Krea 2":
        return krea2.Attention(512, 4, kvheads=1, **settings), (x, rope), {}
    if family == "Flux":
        return SingleStreamBlock(512, 4, **settings), (x, text[:, 0], rope), {}
    padding = torch.finfo(torch.float32).min * (torch.arange(9, device=device) > torch.tensor([[4], [8]]).to(device))
    module = qwen_image.Attention(512, 128, 4, out_dim=512, **settings)
    return module, (x[:, 9:], text, padding), {"image_rotary_emb": rope}


@node("STRING", model="MODEL", family="STRING")
def StandInAttendAs(model, family):
    torch.manual_seed(0)
    module, args, kwargs = _attention_of(family, comfy.model_management.get_torch_device())
    for weight in module.requires_grad_(False).parameters():
        weight.copy_(torch.randn_like(weight) * weight.shape[-1] ** -0.5 + (weight.ndim == 1) / 2)
    options = model.model_options["transformer_options"]
    out, expected = (module(*copy.deepcopy(args), **kwargs, transformer_options=x)[0] for x in (options, {}))
    _log_error(out, expected, options)
    return ""
