"""Jobs on the tiny LTX model."""

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from quickdit.tests.support import workflows
from quickdit.tests.support.workflows import node, through

FLOAT, INT8 = "ltx.safetensors", "ltx-int8.safetensors"


def ltx_graph(name=FLOAT, stock=False, frames=3, side=4, **loader):
    graph = workflows.sample_file(name, 64, steps=2, **loader)
    return graph | {
        "model": node("UNETLoader", unet_name=name, weight_dtype="default") if stock else graph["model"],
        "latent": node("StandInLtxLatent", frames=frames, side=side),
        "flat": node("StandInFlatten", samples=["sampler", 0]),
        "save": node("SaveLatent", samples=["flat", 0], filename_prefix="ltx"),
    }


def save_ltx(comfyui, name, tensors, **metadata):
    """With the float file's config, which ComfyUI builds the model from."""
    with safe_open(comfyui.models / FLOAT, "pt") as file:
        save_file(tensors, comfyui.models / name, file.metadata() | metadata)
    return name


def lora_name(comfyui):
    torch.manual_seed(0)
    shapes = {"attn1.to_q": (256, 256), "audio_to_video_attn.to_out.0": (256, 256), "ff.net.0.proj": (1024, 256)}
    lora = {"diffusion_model.transformer_blocks.1.audio_ff.net.2.diff_b": torch.randn(256)}
    for layer, (rows, columns) in shapes.items():
        stem = f"diffusion_model.transformer_blocks.1.{layer}"
        lora |= {
            f"{stem}.lora_B.weight": torch.randn(rows, 4) / 6,
            f"{stem}.lora_A.weight": torch.randn(4, columns) / 6,
        }
    if not (path := comfyui.base / "models" / "loras" / "ltx.safetensors").exists():
        save_file(lora, path)
    return path.name


def with_lora(comfyui, graph, loader="LoraLoaderModelOnly"):
    return through(graph, loader, lora_name=lora_name(comfyui), strength_model=1.0)


def with_prompt_through(graph, class_type, input_name, **inputs):
    sampler = node("KSampler", **graph["sampler"]["inputs"] | {"positive": ["changed", 0]})
    return graph | {"changed": node(class_type, **{input_name: ["positive", 0]}, **inputs), "sampler": sampler}


def with_hook_lora(graph, name):
    hook = node("CreateHookLoraModelOnly", lora_name=name, strength_model=1.0)
    inputs = {"strength": 1.0, "set_cond_area": "default", "hooks": ["hook", 0]}
    return with_prompt_through(graph | {"hook": hook}, "ConditioningSetProperties", "cond_NEW", **inputs)


def in_float32(comfyui):
    """Under dynamic VRAM and --fp32-unet, ComfyUI 0.30 itself cannot give a bf16 file a hook LoRA."""
    name = "ltx-float32.safetensors"
    if not (comfyui.models / name).exists():
        save_ltx(comfyui, name, {key: x.float() for key, x in load_file(comfyui.models / FLOAT).items()})
    return name
