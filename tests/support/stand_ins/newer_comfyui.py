"""What a plugin meets of Qwen-Image-2.1 in ComfyUI 0.45, for a ComfyUI that lacks it. Our plugin picks its base classes
when it is imported, so this must come first. PLAIN_COMFYUI leaves ComfyUI as it is."""

import logging
import os
from typing import ClassVar

import comfy.conds
import comfy.latent_formats
import comfy.lora
import comfy.model_base
import comfy.model_detection
import comfy.supported_models
import comfy.supported_models_base
import torch

TELLING_LAYERS = ("img_in", "proj_out", "modulation.1", "txt_in.text_norm", "transformer_blocks.0.attn.norm_q")
_older_detection = comfy.model_detection.detect_unet_config
_older_key_map, _older_load_lora = comfy.lora.model_lora_keys_unet, comfy.lora.load_lora


class StockModule(torch.nn.Module):
    """It lets a job finish, and computes nothing."""

    def __init__(self, dtype, **_sizes):
        super().__init__()
        self.dtype, self.unused = dtype, torch.nn.Linear(1, 1)
        logging.info("the stock module is built")

    def reset_prefix_cache(self, _is_on):
        pass

    def can_cache_prefix(self, _options):
        return False

    def forward(self, x, *_args, **_kwargs):
        return torch.zeros_like(x)


class QwenImage21(comfy.model_base.QwenImage):
    """It builds no module but its own, and calls methods that only that one has."""

    def __init__(self, model_config, **options):
        super().__init__(model_config, **options, unet_model=StockModule)

    def _tell_module(self, patcher):
        vars(self)["_patcher"] = patcher
        if hasattr(self, "diffusion_model"):  # it is first set before there is one
            self.diffusion_model.reset_prefix_cache(patcher is not None)

    current_patcher = property(lambda self: self._patcher, _tell_module)

    def get_writable_model(self, _conds, _noise_shape, model_options, _device):
        self.diffusion_model.can_cache_prefix(model_options.get("transformer_options", {}))

    def extra_conds(self, image_slots=None, **others):
        slots = {} if image_slots is None else {"image_slots": comfy.conds.CONDConstant(image_slots)}
        return super().extra_conds(**others) | slots


class Config(comfy.supported_models_base.BASE):
    unet_config: ClassVar = {"image_model": "qwen_image21"}
    unet_extra_config: ClassVar = {}
    sampling_settings: ClassVar = {"shift": 0.69, "multiplier": 1.0}
    supported_inference_dtypes = (torch.bfloat16, torch.float32)
    latent_format = staticmethod(lambda: comfy.latent_formats.QwenImage21())

    def get_model(self, *_weights, **options):
        return QwenImage21(self, **options)


def _detect(weights, prefix, *args, **kwargs):
    if all(f"{prefix}{layer}.weight" in weights for layer in TELLING_LAYERS):
        return dict(Config.unet_config)
    return _older_detection(weights, prefix, *args, **kwargs)


def _spellings(layer):
    """Those that ComfyUI adds for Qwen-Image, beside the two that every model has."""
    return layer, f"transformer.{layer}", f"lycoris_{layer.replace('.', '_')}"


def _key_map(model, *args):
    """In these spellings a fused MLP has no name, and its halves stand for its rows."""
    names = _older_key_map(model, *args)
    for key, weight in model.state_dict().items() if isinstance(model, comfy.model_base.QwenImage) else ():
        layer = key.removeprefix("diffusion_model.").removesuffix(".weight")
        if layer.endswith(".img_mlp.gate_up"):
            mlp, rows = layer.removesuffix(".gate_up"), len(weight) // 2
            for name in _spellings(layer):
                del names[name]
            for half, start in (("gate_layer", 0), ("proj", rows)):
                names |= dict.fromkeys(_spellings(f"{mlp}.{half}"), (key, (0, start, rows)))
        elif ".img_mlp." in layer:  # of two names for one spelling, the later wins
            names |= dict.fromkeys(_spellings(layer), key)
    return names


def _load_lora(tensors, *args, **kwargs):
    """Any key that ends in `.config` reaches the patcher under its own name, whether or not it names a layer."""
    settings = {key: ("config", (x,)) for key, x in tensors.items() if key.endswith(".config")}
    return _older_load_lora({k: x for k, x in tensors.items() if k not in settings}, *args, **kwargs) | settings


if not hasattr(comfy.model_base, "QwenImage21") and not os.environ.get("PLAIN_COMFYUI"):
    comfy.model_base.QwenImage21, comfy.supported_models.QwenImage21 = QwenImage21, Config
    comfy.supported_models.models.append(Config)
    comfy.model_detection.detect_unet_config = _detect
    comfy.lora.model_lora_keys_unet, comfy.lora.load_lora = _key_map, _load_lora
