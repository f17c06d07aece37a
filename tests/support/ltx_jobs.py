"""Jobs on the tiny LTX model."""

from safetensors import safe_open
from safetensors.torch import save_file

from quickdit.tests.support import workflows
from quickdit.tests.support.workflows import node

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
