"""Jobs on the tiny LTX model."""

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
