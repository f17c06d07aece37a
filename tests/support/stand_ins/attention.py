"""Calls attention as ComfyUI's models do, through whatever override a MODEL carries."""

import json
import logging

import comfy.model_management
import torch
from comfy.ldm.modules.attention import attention_pytorch

from .registry import node

BATCH, HEADS, QUERIES, KEYS = 2, 3, 70, 90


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


@node("STRING", model="MODEL", call="STRING")
def StandInAttend(model, call):
    options, device = json.loads(call), comfy.model_management.get_torch_device()
    head_dim, key_heads = options.pop("head_dim", 64), options.pop("key_heads", HEADS)
    sizes = [(options.pop("queries", QUERIES), HEADS), (KEYS, key_heads), (KEYS, key_heads)]
    tensors = [torch.randn(BATCH, *size, head_dim, device=device) for size in sizes]
    tensors = [x.transpose(1, 2) if options.get("skip_reshape") else x.flatten(2) for x in tensors]
    mask = _mask(options.pop("mask"), device) if "mask" in options else None
    transformer_options = model.model_options["transformer_options"]
    out = attention_pytorch(*tensors, HEADS, mask, transformer_options=transformer_options, **options)
    expected = attention_pytorch(*tensors, HEADS, mask, **options)
    assert out.shape == expected.shape
    calls = transformer_options["optimized_attention_override"].calls
    logging.info(
        "error %.4f, passed on for %s", (out - expected).norm() / expected.norm().clamp_min(1e-9), [*calls.passed_on]
    )
    calls.passed_on.clear()
    return ""


@node("MODEL", model="MODEL")
def StandInOtherOverride(model):
    def override(original, *args, **kwargs):
        logging.info("the other override is called")
        return original(*args, **kwargs)

    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    return model
