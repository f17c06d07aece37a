"""Files that people mistake for the model, each with what its message must say."""

import io
import json
import struct

import torch
from safetensors.torch import save


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def with_zeros(whole, start, stop=None):
    """As a download leaves a file whose size it reserved at the start."""
    stop = stop or len(whole)
    return whole[:start] + bytes(stop - start) + whole[stop:]


def _pickled(**options):
    torch.save({"weight": torch.ones(1)}, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def _holding(*keys, metadata=None):
    return save({key: torch.ones(2, 2) for key in keys}, metadata)


def bad_files(whole):
    """`whole` is a good file's content."""
    lfs = b"version https://git-lfs.github.com/spec/v1\r\noid sha256:" + b"0" * 64
    return [
        (b"", "is empty"),
        (whole[:-1], f"is cut short: {len(whole) - 1:,} of {len(whole):,} bytes"),
        (whole[:100], "is cut short, at 100 bytes"),
        (lfs, "is a Git LFS pointer"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "is an HTML page"),
        (b'{"error": "Access to model is restricted"}', "is not a safetensors file"),
        (b"GGUF\x03\0\0\0" + bytes(100), "is a GGUF file that holds no tensors"),
        (bytes(len(whole)), "its download or copy did not finish"),
        (_pickled(), "is a pickle"),
        (_pickled(_use_new_zipfile_serialization=False), "is a pickle"),
        (whole[:9] + b"\0" + whole[10:], "has a damaged header"),
        (with_zeros(whole, len(whole) // 2), "its download or copy did not finish"),
        (with_header({"a": {"dtype": "F32", "shape": [2**31, 2**31], "data_offsets": [0, 4]}}, bytes(4)), "damaged"),
        (with_header({"a": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}), "is cut short"),
        (with_header({"a": []}), "has a damaged header"),
        (struct.pack("<Q", 2**31) + b"{}", "and the limit is 16,777,216"),
        (_holding("transformer_blocks.0.attn.to_q.qweight"), "QuantFunc or Nunchaku"),
        (_holding("a", metadata={"quantfunc_version": "1"}), "but a QuantFunc model"),
    ]


def other_parts():
    """Sound files that hold no diffusion model. Only ComfyUI can be sure of that."""
    return [
        (_holding("decoder.conv_in.weight", "encoder.conv_in.weight"), "but a VAE"),
        (_holding("diffusion_model.img_in.lora_A.weight"), "but a LoRA"),
        (_holding("lycoris_img_in.lokr_w1"), "but a LoRA"),
        (_holding("diffusion_model.head.modulation", "diffusion_model.blocks.0.self_attn.q.diff"), "but a LoRA"),
        (_holding("model.embed_tokens.weight"), "but a text encoder"),
        (_holding("shared.weight", "encoder.final_layer_norm.weight"), "but a text encoder"),
        (_holding("condition_embedder.time_proj.weight"), "but a model with diffusers' names"),
        (_holding("a"), "Check that it is a diffusion model"),
    ]
