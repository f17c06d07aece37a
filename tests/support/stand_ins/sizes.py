"""What ComfyUI itself counts, to hold `plan` against."""

import json
import logging

from comfy.model_management import module_size
from comfy.patcher_extension import WrappersMP

import nodes

from .registry import node


@node("STRING", model="MODEL")
def StandInModelSize(model):
    """Without its table of noise levels, which counts beside a tiny model."""
    logging.info("model size: %d", model.model_size() - module_size(model.model.model_sampling))
    return ""


@node("LATENT", name="STRING", inputs="STRING")
def StandInEmptyLatent(name, inputs):
    """One of ComfyUI's own nodes, without the VAE that it needs only for a start picture."""
    return nodes.NODE_CLASS_MAPPINGS[name].execute(**json.loads(inputs))[0]


@node("MODEL", model="MODEL", layer="STRING")
def StandInCountRows(model, layer):
    def log_rows(_layer, inputs):
        logging.info("rows: %d", inputs[0].shape[:-1].numel())

    def counting(sample, *args, **kwargs):
        with model.model.diffusion_model.get_submodule(layer).register_forward_pre_hook(log_rows):
            return sample(*args, **kwargs)

    model = model.clone()
    model.add_wrapper(WrappersMP.SAMPLER_SAMPLE, counting)
    return model
