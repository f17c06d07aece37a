"""ComfyUI's model and config classes around our module. They build on ComfyUI's own Qwen-Image-2.1 classes where it
has them, since other plugins test for those."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, ClassVar, NamedTuple

import comfy.conds
import comfy.latent_formats
import comfy.model_base
import comfy.model_management
import comfy.supported_models
import comfy.supported_models_base
import torch

from ...demo import codec, is_demo
from ...engine.memory.streaming import SLOTS
from ...engine.qwen_image21.config import HEAD_DIM, SHIFT, Config
from ...engine.qwen_image21.denoiser import Denoiser
from ...engine.qwen_image21.inputs import check_batch, check_limits
from ...engine.selection import COMPUTE_DTYPES
from ..common.messages import warn
from .hooks import attending_for, has_hooks
from .module import ATTENTION_OPTION, DenoiserModule
from .prefix_cache import cache_device

_BaseModel: Any = getattr(comfy.model_base, "QwenImage21", comfy.model_base.QwenImage)


class _DemoLatentFormat(comfy.latent_formats.LatentFormat):
    latent_channels = codec.CHANNELS
    spacial_downscale_ratio = codec.PATCH

    def __init__(self) -> None:
        # Previews show each patch's mean colour, from -1 to 1.
        pixels = codec.PATCH**2
        self.latent_rgb_factors = (torch.eye(4, 3).repeat_interleave(pixels, 0) * 2 / pixels).tolist()


class _ConfigForOlderComfyUI(comfy.supported_models_base.BASE):
    unet_extra_config: ClassVar[dict[str, Any]] = {}
    sampling_settings: ClassVar[dict[str, float]] = {"multiplier": 1.0, "shift": SHIFT}


def latent_format_for(config: Config) -> Any:
    if is_demo(config):
        return _DemoLatentFormat()
    if not hasattr(comfy.latent_formats, "QwenImage21"):
        raise RuntimeError("This ComfyUI is too old for Qwen-Image-2.1. Please update ComfyUI.")
    return comfy.latent_formats.QwenImage21()


def compute_dtype(device: torch.device) -> torch.dtype:
    dtype = comfy.model_management.unet_dtype(device, supported_dtypes=list(COMPUTE_DTYPES))
    if dtype not in COMPUTE_DTYPES:
        warn(f"QuickDiT computes in bfloat16, not in the {dtype} that ComfyUI was started with.")
    return dtype if dtype in COMPUTE_DTYPES else torch.bfloat16


def _model_config(denoiser: Denoiser) -> Any:
    config = denoiser.config
    model_config = getattr(comfy.supported_models, "QwenImage21", _ConfigForOlderComfyUI)(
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
    model_config.latent_format = latent_format_for(config)
    model_config.set_inference_dtype(denoiser.dtype, None)
    return model_config


class _Job(NamedTuple):
    attention: str
    cache_device: str = "auto"
    is_hooked: bool = False
    prefixes: tuple[int, ...] = ()  # the tokens of each of its prompts


def _ignored(_model: object, _value: object) -> None:
    """ComfyUI's own count, which knows nothing of our weights."""


class QuickDiTModel(_BaseModel):
    current_patcher = None  # shadows ComfyUI's property, which reaches into the stock module's cache
    model_loaded_weight_memory = property(
        lambda self: self.denoiser.weights.resident_bytes + self.diffusion_model.cache.resident_bytes, _ignored
    )
    model_lowvram = property(lambda self: self.denoiser.weights.resident_bytes < self.denoiser.weights.nbytes, _ignored)

    def __init__(self, denoiser: Denoiser) -> None:
        # ComfyUI's QwenImage21 would build the stock module.
        comfy.model_base.QwenImage.__init__(
            self, _model_config(denoiser), unet_model=lambda **_stock_arguments: DenoiserModule(denoiser)
        )
        self.denoiser, self.job = denoiser, _Job(denoiser.selection.attention)
        self.weights_cap = math.inf  # bytes of VRAM, while a job runs

    def get_writable_model(self, *_args: Any, **_kwargs: Any) -> None:
        """ComfyUI asks for the stock module's cache."""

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
        """Rows run one after another, so the batch size counts only under hooks."""
        shapes, denoiser, target = cond_shapes or {}, self.denoiser, math.prod(input_shape[2:])
        texts = [shape[1] for shape in shapes.get("c_crossattn", [])]
        references = [shape[2] for shape in shapes.get("ref_latents", [])]
        longest, attention = max(texts, default=0) + max(references, default=0), self.job.attention
        if self.job.is_hooked:  # a hook's own blocks, as ControlNet's, take the whole batch in float
            its_own = input_shape[0] * (longest + target) * (8 * denoiser.config.width + 3 * denoiser.config.hidden)
            return denoiser.working_bytes(longest + target, attention) + its_own * denoiser.dtype.itemsize
        if self.job.cache_device == "off":
            return denoiser.working_bytes(longest + target, "exact")
        working = denoiser.working_bytes(max(longest, target), attention)
        slots = sum(denoiser.key_segment_sizes(longest, attention)[:SLOTS])
        wants_gpu = self.job.cache_device == "gpu"  # then it counts whole, even in what ComfyUI asks as a minimum
        lengths = self.job.prefixes if wants_gpu else map(sum, zip_longest(texts, references, fillvalue=0))
        prefixes = sum(sum(denoiser.key_segment_sizes(tokens, attention)) for tokens in lengths)
        missing = 0 if self.job.cache_device == "cpu" else prefixes - self.diffusion_model.cache.resident_bytes
        spare = _vram_for_models(denoiser.device) - working - (0 if wants_gpu else denoiser.weights.nbytes)
        return working + int(max(slots, min(missing, spare)))


def _vram_for_models(device: torch.device) -> float:
    """What would be free without any."""
    management = comfy.model_management
    loaded = sum(model.loaded_size() for model in management.loaded_models() if model and model.load_device == device)
    return management.get_free_memory(device) + loaded - management.minimum_inference_memory()


def prepare_job(prepare: Any, patcher: Any, noise_shape: Sequence[int], conds: dict, *args: Any, **kwargs: Any) -> Any:
    """Runs before ComfyUI loads anything for a job: refuses one past the limits, and tells the estimates of it."""
    check_batch(noise_shape[0])
    prefixes = []
    for cond in (cond for listed in conds.values() for cond in listed):
        text = cond["cross_attn"].shape[1] if cond.get("cross_attn") is not None else 0
        check_limits(text, noise_shape[2:], references := cond.get("reference_latents") or [])
        prefixes.append(text + sum(reference.shape[2:].numel() for reference in references))
    options = (kwargs.get("model_options") or patcher.model_options).get("transformer_options", {})
    attention = attending_for(
        options, options.get(ATTENTION_OPTION, patcher.model.denoiser.selection.attention), 0, 1, ()
    ).kind
    patcher.model.weights_cap = math.inf  # this and the next, should the last job have ended without `cleanup`
    patcher.model.diffusion_model.cache.drop_passing()
    is_hooked = has_hooks(options, patcher.model.denoiser.config.blocks)
    patcher.model.denoiser.expects_calls = patcher.may_hook_layers()
    patcher.model.job = _Job(attention, cache_device(options, attention), is_hooked, tuple(prefixes))
    return prepare(patcher, noise_shape, conds, *args, **kwargs)
