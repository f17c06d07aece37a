"""The engine, dressed as the `nn.Module` that ComfyUI calls."""

from collections.abc import Callable
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers
from torch import Tensor, nn

from ...engine.log import some
from ...engine.qwen_image21.attention import Attending
from ...engine.qwen_image21.denoiser import Denoiser
from ...engine.qwen_image21.inputs import Prompt, check_shape, split_prompts
from ...engine.qwen_image21.named_layers import HEAD_NORMS
from ...engine.qwen_image21.uncached import WholeSequence
from ..common.job_report import last_job
from ..common.messages import show, warn
from .hooks import IGNORED, HookedSequence, attending_for, has_hooks
from .layers import StockLayers
from .prefix_cache import ComfyUICache, cache_device

ATTENTION_OPTION = "quickdit_attention"  # in transformer_options; it overrules the loader's input
GIB = 2**30


def _on_block() -> None:
    comfy.model_management.throw_exception_if_processing_interrupted()


class DenoiserModule(nn.Module):
    def __init__(self, denoiser: Denoiser) -> None:
        super().__init__()
        self.dtype, self._denoiser, self.cache = denoiser.dtype, denoiser, ComfyUICache(denoiser)
        self.inner_dim, self.out_channels = denoiser.config.width, denoiser.config.channels  # as stock's has
        self._last_sigma: float | None = None
        self.stock_layers = StockLayers(self, denoiser)

    def reset_prefix_cache(self, _enabled: bool) -> None:
        """Stock's method. A node calls it when its hooks change within a job."""
        self.cache.drop_passing()

    def end_job(self) -> None:
        self.cache.end_job()
        self._last_sigma, self.cache.prefills = None, 0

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
        if control is not None:
            warn(f"{IGNORED} Apply ControlNet. For this model, use Fun ControlNet, which is a model patch.")
        layers, calls = self._denoiser.layers, self.stock_layers.changed()
        # Stock calls the norms of q and k only for an attn1_patch, and so do we.
        norms = [name for name in calls if name.endswith(tuple(HEAD_NORMS))]
        if norms and not transformer_options.get("patches", {}).get("attn1_patch"):
            warn(f"{IGNORED} hooks on these layers: {some(norms)}")
        if calls:
            self._denoiser.require_plain_products()
        before, layers.calls = layers.calls, calls
        try:
            return self._velocity(x, timestep, context, ref_latents or [], image_slots, transformer_options)
        finally:
            layers.calls = before

    def _velocity(
        self,
        x: Tensor,
        timestep: Tensor,
        context: Tensor,
        references: list[Tensor],
        image_slots: list[int] | None,
        options: dict[str, Any],
    ) -> Tensor:
        denoiser = self._denoiser
        check_shape("the latent", x, ["B", denoiser.config.channels, "h", "w"], ". Is it from this model's VAE?")
        slots = (image_slots or [])[: len(references)]  # as stock does
        prompts = split_prompts(denoiser.config, context, x.shape[2:], references, slots, mask=None)
        options.update(total_blocks=denoiser.config.blocks, block_type="single")
        attention = options.get(ATTENTION_OPTION, denoiser.selection.attention)
        attendings = [
            attending_for(options, attention, row, len(x), denoiser.config.exact_blocks) for row in range(len(x))
        ]
        self._tell_of_selection(attendings[0], attention)

        if has_hooks(options, denoiser.config.blocks):
            self._tell_of_prefix("A model patch turned the prompt cache off, so each step takes longer.", show)
            return HookedSequence(denoiser, prompts, timestep, attention, x, options).velocity(x, _on_block).to(x)
        device_option = cache_device(options, attendings[0].kind)
        if (sigma := timestep[0].item()) != self._last_sigma:
            self.cache.next_step()
            self._last_sigma = sigma
        rows = zip(prompts, x, timestep, attendings, strict=True)
        return torch.stack([self._step(*row, device_option) for row in rows]).to(x)

    def _step(self, prompt: Prompt, latent: Tensor, sigma: Tensor, attending: Attending, device_option: str) -> Tensor:
        denoiser, cache = self._denoiser, self.cache
        if device_option == "off":
            self._tell_of_prefix("The Cache node turned the prompt cache off.")
        elif (prefix := cache.prefix_within_ram(prompt, attending, device_option)) is None:
            self._tell_of_prefix("The prompt cache is off, because VRAM and RAM together cannot hold it.", warn)
        else:
            for notice in prefix.key_segments.notices(streams_by_choice=device_option == "cpu"):
                warn(notice)
            made = f"{cache.prefills} computed anew" if cache.prefills else "reused"
            self._tell_of_prefix(f"Prompt cache: {made}, {prefix.key_segments.streamed_bytes / GIB:.2f} GiB in RAM")
            return denoiser.step(prefix, latent, sigma, attending, _on_block)
        return WholeSequence(denoiser, [prompt], sigma[None], lambda _: attending).velocity(latent[None], _on_block)[0]

    def _tell_of_prefix(self, fact: str, tell: Callable[[str], None] | None = None) -> None:
        last_job.current()["prefix"] = fact
        if tell:
            tell(fact)

    def _tell_of_selection(self, attending: Attending, attention: str) -> None:
        weights = self._denoiser.weights
        if attending.owner is not None and attention == "8bit":
            warn(
                "Another node replaces QuickDiT's 8-bit attention, which now gets only the calls that the node "
                "declines. To use ours for all, add QuickDiT Attention after it."
            )
        for notice in weights.notices():
            warn(notice)
        used = attending.kind if attending.owner is None else "from another node"
        sizes = f"Weights: {weights.nbytes / GIB:.2f} GiB, {weights.streamed_bytes / GIB:.2f} GiB in RAM"
        last_job.current().update(selection=f"Ran with {self._denoiser.describe(used)}", weights=sizes)
        if calls := self._denoiser.layers.calls:
            last_job.current()["layers"] = f"{len(calls)} layers ran through another node's code, as for a bypass LoRA"
