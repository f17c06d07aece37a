"""The tiny Flux 1 in each of the ways in which people have quantized files."""

import json

import torch

from quickdit.tests.support.family_jobs import block_linears, quantized, save_model, weights_of

PREFIX = "model.diffusion_model."


def in_fp8(weights, scale_name=None, by_row=False):
    tensors = dict(weights)
    for key, x in weights.items():
        if key.endswith(".weight") and x.ndim == 2:
            scale = (x.abs().amax(1, keepdim=True) if by_row else x.abs().max()).float() / 448 if scale_name else 1
            tensors[key] = (x / scale).to(torch.float8_e4m3fn)
            tensors |= {key.replace(".weight", f".{scale_name}"): scale} if scale_name else {}
    return tensors


def with_listed_markers(tensors):
    layers = {key.removesuffix(".weight_scale"): {"format": "float8_e4m3fn"} for key in tensors if "_scale" in key}
    return tensors, {"_quantization_metadata": json.dumps({"layers": layers})}


def prefixed(tensors, prefix=PREFIX):
    return {prefix + key: x.clone() for key, x in tensors.items()}


SOURCES = {
    "plain-fp8": lambda x: (in_fp8(x), {}),
    "listed-fp8": lambda x: with_listed_markers(prefixed(in_fp8(x, "weight_scale"))),
    "unmarked-fp8": lambda x: (in_fp8(x, "weight_scale"), {}),
    "fp8-by-row": lambda x: (in_fp8(x, "weight_scale", by_row=True), {}),
    "old-fp8": lambda x: (in_fp8(x, "scale_weight") | {"scaled_fp8": torch.zeros(0).to(torch.float8_e4m3fn)}, {}),
    "int8": lambda x: (prefixed(quantized(x, block_linears("flux-1", x)), "transformer."), {}),
    "int4": lambda x: (quantized(x, block_linears("flux-1", x) + block_linears("flux-1", x, True), "int4"), {}),
    "packed-ends": lambda x: (quantized(x, [*block_linears("flux-1", x), "img_in", "txt_in"], "nvfp4"), {}),
}


def source_file(comfyui, kind):
    if not (comfyui.models / (name := f"source-{kind}.safetensors")).exists():
        tensors, metadata = SOURCES[kind](weights_of(comfyui, "flux-1"))
        save_model(comfyui, "flux-1", name, tensors, **metadata)
    return name
