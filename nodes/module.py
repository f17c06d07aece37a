"""The engine, dressed as the `nn.Module` that ComfyUI calls."""

from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers
from torch import Tensor, nn

from ..engine.prefix_cache import PrefixCache
from ..engine.qwen_image21.denoiser import Denoiser
from ..engine.qwen_image21.inputs import check_shape, split_prompts
from .notices import warn
from .refusals import check_call

ATTENTION_OPTION = "quickdit_attention"  # in transformer_options; it overrules the loader's input


class _Outline(nn.Module):
    """A layer's stock name and shape without its data, so that LoRA nodes find it and their patches reach us."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.empty(shape, dtype=dtype, device="meta")  # not a Parameter, which ComfyUI would move

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.weight


class _Group(nn.Module):
    """Indexable, because the host follows a name such as `modulation.1` by index."""

    def __getitem__(self, index: int) -> nn.Module:
        return self.get_submodule(str(index))


class DenoiserModule(nn.Module):
    def __init__(self, denoiser: Denoiser) -> None:
        super().__init__()
        self.dtype = denoiser.dtype
        self._denoiser, self._cache = denoiser, PrefixCache(denoiser)
        self._last_sigma: float | None = None
        self._loaders_attention = denoiser.attention
        self.transformer_blocks = nn.ModuleList()
        # The MLP under both of its spellings. ComfyUI makes its map of LoRA keys from these names, and offers a model
        # no other way to extend it.
        for layer, shape in (
            denoiser.config.fused().layer_shapes() | denoiser.config.fused(False).layer_shapes()
        ).items():
            *path, name = layer.split(".")
            parent: nn.Module = self
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, _Group())
                parent = parent.get_submodule(part)
            parent.add_module(name, _Outline(shape, self.dtype))

    def end_job(self) -> None:
        self._cache.clear()
        self._denoiser.attention = self._loaders_attention
        self._last_sigma = None

    def forward(
        self,
        x: Tensor,
        timestep: Tensor,
        context: Tensor,
        ref_latents: list[Tensor] | None = None,
        image_slots: list[int] | None = None,
        transformer_options: dict[str, Any] | None = None,
        **more: Any,
    ) -> Tensor:
        options = {} if transformer_options is None else transformer_options
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options)
        executor = WrapperExecutor.new_class_executor(self._forward, self, wrappers)
        return executor.execute(x, timestep, context, ref_latents, image_slots, options, **more)

    def _forward(
        self,
        x: Tensor,
        timestep: Tensor,
        context: Tensor,
        ref_latents: list[Tensor] | None,
        image_slots: list[int] | None,
        transformer_options: dict[str, Any],
        control: object = None,
        **_ignored_by_stock_too: Any,
    ) -> Tensor:
        check_call(transformer_options, control)
        self._denoiser.attention = transformer_options.get(ATTENTION_OPTION, self._loaders_attention)
        config, references = self._denoiser.config, ref_latents or []
        check_shape("the latent", x, ["B", config.channels, "h", "w"], ". Is it from this model's VAE?")
        slots = (image_slots or [])[: len(references)]  # as stock does
        prompts = split_prompts(config, context, x.shape[2:], references, slots, mask=None)

        if self._last_sigma is None:
            _warn_of_cache_options(transformer_options.get("qwen_image21_cache", {}))
        if (sigma := timestep[0].item()) != self._last_sigma:
            self._cache.drop_unused()
            self._last_sigma = sigma

        on_block = comfy.model_management.throw_exception_if_processing_interrupted
        velocities = [
            self._denoiser.step(self._cache.prefix_for(prompt, on_block), latent, row_sigma, on_block)
            for prompt, latent, row_sigma in zip(prompts, x, timestep, strict=True)
        ]
        return torch.stack(velocities).to(x)


def _warn_of_cache_options(options: dict[str, str]) -> None:
    if options.get("device", "auto") not in ("auto", "gpu") or options.get("dtype", "default") != "default":
        warn(
            f"QuickDiT ignores the Qwen Image 2.1 Cache node's settings {options}: its prefix stays on the GPU, "
            "stored as the loader's attention input says."
        )
