"""Inputs that several nodes share. Their choices must not depend on the machine, or workflows would not travel."""

from comfy_api.latest import io

from ...engine.selection import ATTENTIONS, PRECISIONS
from . import comfyui_loader


def precision_input(with_comfyui: bool = False) -> io.Combo.Input:
    tooltip = (
        "auto is a quantized file's own format, and int8 for a float file. mxfp8 suits RTX 50. int4 needs the least "
        "memory. int4-a4, for RTX 30 and 40, also rounds activations to 4 bits, and is the least accurate. exact "
        "does not quantize, and needs twice int8's memory."
    )
    options = list(PRECISIONS)
    if with_comfyui:
        options.append(comfyui_loader.PRECISION)
        tooltip += " comfyui checks the hash, then uses ComfyUI's own loader and none of QuickDiT's kernels."
    return io.Combo.Input("precision", options=options, default="auto", tooltip=tooltip)


def attention_input() -> io.Combo.Input:
    tooltip = "8bit is faster; exact is torch's attention. auto is 8bit, except under exact precision."
    return io.Combo.Input("attention", options=list(ATTENTIONS), default="auto", tooltip=tooltip)
