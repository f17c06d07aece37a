"""Inputs that several nodes share. Their choices must not depend on the machine, or workflows would not travel."""

from comfy_api.latest import io

from ..engine.loading import ATTENTIONS, PRECISIONS


def precision_input() -> io.Combo.Input:
    tooltip = "int8 runs on the fused kernels; exact does not quantize, and needs twice the memory. auto is int8."
    return io.Combo.Input("precision", options=list(PRECISIONS), default="auto", tooltip=tooltip)


def attention_input() -> io.Combo.Input:
    tooltip = "8bit is faster; exact is torch's attention. auto is 8bit, except under exact precision."
    return io.Combo.Input("attention", options=list(ATTENTIONS), default="auto", tooltip=tooltip)
