"""ComfyUI's model and config classes around our module. They build on the host's own Qwen-Image-2.1 classes where it
has them, since other plugins test for those."""

import math
from typing import Any, ClassVar

import comfy.conds
import comfy.latent_formats
import comfy.model_base
import comfy.supported_models
import comfy.supported_models_base
import torch

from ..demo import codec, is_demo
from ..engine.qwen_image21 import memory
from ..engine.qwen_image21.config import HEAD_DIM, SHIFT, Config
from ..engine.qwen_image21.denoiser import Denoiser
from .module import DenoiserModule

_HostModel: Any = getattr(comfy.model_base, "QwenImage21", comfy.model_base.QwenImage)


class _DemoLatentFormat(comfy.latent_formats.LatentFormat):
    latent_channels = codec.CHANNELS
    spacial_downscale_ratio = codec.PATCH

    def __init__(self) -> None:
        # Previews show each patch's mean colour, from -1 to 1.
        pixels = codec.PATCH**2
        self.latent_rgb_factors = (torch.eye(4, 3).repeat_interleave(pixels, 0) * 2 / pixels).tolist()


class _ConfigForOlderHosts(comfy.supported_models_base.BASE):
    unet_extra_config: ClassVar[dict[str, Any]] = {}
    sampling_settings: ClassVar[dict[str, float]] = {"multiplier": 1.0, "shift": SHIFT}


def latent_format_for(config: Config) -> Any:
    if is_demo(config):
        return _DemoLatentFormat()
    if not hasattr(comfy.latent_formats, "QwenImage21"):
        raise RuntimeError("This ComfyUI has no Qwen-Image-2.1 latent format, text encoder or VAE: update ComfyUI")
    return comfy.latent_formats.QwenImage21()


def _host_config(denoiser: Denoiser) -> Any:
    config = denoiser.config
    host_config = getattr(comfy.supported_models, "QwenImage21", _ConfigForOlderHosts)(
        {
            "image_model": "qwen_image21",
            "in_channels": config.channels,
            "out_channels": config.channels,
            "num_layers": config.blocks,
            "attention_head_dim": HEAD_DIM,
            "num_attention_heads": config.heads,
            "context_in_dim": config.context_dim,
            "mlp_ratio": config.hidden // config.width,
            "fused_mlp": config.fused_mlp,
        }
    )
    host_config.latent_format = latent_format_for(config)
    host_config.set_inference_dtype(denoiser.dtype, None)
    return host_config


class QuickDiTModel(_HostModel):
    current_patcher = None  # shadows the host's property, which reaches into the stock module's cache

    def __init__(self, denoiser: Denoiser) -> None:
        # The host's QwenImage21 would build the stock module.
        comfy.model_base.QwenImage.__init__(
            self, _host_config(denoiser), unet_model=lambda **_stock_arguments: DenoiserModule(denoiser)
        )
        self.denoiser = denoiser

    def get_writable_model(self, *_args: Any, **_kwargs: Any) -> None:
        """The host asks for the stock module's cache."""

    def extra_conds(self, **kwargs: Any) -> dict[str, Any]:
        conds = super().extra_conds(**kwargs)
        if (slots := kwargs.get("image_slots")) is not None:
            conds["image_slots"] = comfy.conds.CONDConstant(slots)
        return conds

    def extra_conds_shapes(self, **kwargs: Any) -> dict[str, list[int]]:
        """Under the names, and in the shapes, that the sampler uses when it asks about a batch."""
        tokens = sum(math.prod(latent.shape[-2:]) for latent in kwargs.get("reference_latents") or [])
        shapes = {"ref_latents": [1, self.denoiser.config.channels, tokens]}
        if (text := kwargs.get("cross_attn")) is not None:
            shapes["c_crossattn"] = list(text.shape)
        return shapes

    def memory_required(self, input_shape: list[int], cond_shapes: dict[str, list[list[int]]] | None = None) -> int:
        """Rows run one after another, so the batch size does not count; each distinct prompt's prefix does."""
        shapes = cond_shapes or {}
        texts = [shape[1] for shape in shapes.get("c_crossattn", [])]
        references = [shape[2] for shape in shapes.get("ref_latents", [])]
        longest = max(math.prod(input_shape[2:]), max(texts, default=0) + max(references, default=0))
        denoiser, prefix = self.denoiser, sum(texts) + sum(references)
        fused = denoiser.precision == "int8" and denoiser.ops.name == "fused kernels"
        activations = memory.activation_bytes(denoiser.config, longest, fused, denoiser.attention, denoiser.dtype)
        return activations + memory.prefix_bytes(
            denoiser.config, prefix, denoiser.attention, denoiser.dtype, denoiser.ops.tuning
        )
