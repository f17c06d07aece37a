"""Inputs that several nodes share. Their choices must not depend on the machine, or workflows would not travel."""

from comfy_api.latest import io

from ..engine.paths import ATTENTIONS, PRECISIONS


def precision_input() -> io.Combo.Input:
    tooltip = (
        "auto is a quantized file's own format, and int8 for a float file. mxfp8 suits RTX 50. int4 needs the least "
        "memory. int4-a4, for RTX 30 and 40, also rounds activations to 4 bits, and is the least accurate. exact "
        "does not quantize, and needs twice int8's memory."
    )
    return io.Combo.Input("precision", options=list(PRECISIONS), default="auto", tooltip=tooltip)


def attention_input() -> io.Combo.Input:
    tooltip = "8bit is faster; exact is torch's attention. auto is 8bit, except under exact precision."
    return io.Combo.Input("attention", options=list(ATTENTIONS), default="auto", tooltip=tooltip)
