"""Inputs that several nodes share. Their choices must not depend on the machine, or workflows would not travel."""

from comfy_api.latest import io

from ...engine.formats import DEFAULT, PRECISIONS
from ...engine.selection import ATTENTION_CHOICES, PRECISION_CHOICES
from . import comfyui_loader


def precision_input(with_comfyui: bool = False) -> io.Combo.Input:
    tooltip = f"auto keeps the format of a quantized file, and runs any other file as {DEFAULT.NAME}. "
    tooltip += " ".join(f"{name} {precision.TOOLTIP}" for name, precision in PRECISIONS.items())
    tooltip += (
        " fastest takes whichever is the fastest on this GPU, which is 4 bits on RTX 30, 40 and 50. 4 bits change the "
        "picture: published tests put the error of a step at 7.3% for nvfp4 and 1.05% for int8, and very small text "
        "smears."
    )
    options = list(PRECISION_CHOICES)
    if with_comfyui:
        options.append(comfyui_loader.PRECISION)
        tooltip += " comfyui checks the hash, then uses ComfyUI's own loader and none of QuickDiT's kernels."
    return io.Combo.Input("precision", options=options, default="auto", tooltip=tooltip)


def attention_input() -> io.Combo.Input:
    tooltip = "8bit is faster, and exact does not quantize. auto is 8bit, unless the precision is exact."
    return io.Combo.Input("attention", options=list(ATTENTION_CHOICES), default="auto", tooltip=tooltip)
