"""The engine behind the interface of diffusers' QwenImage21Transformer2DModel."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from diffusers import ModelMixin, QwenImage21Transformer2DModel
from diffusers.hooks.group_offloading import _is_group_offload_enabled
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn

from ..engine.qwen_image21.config import EPS, HEAD_DIM
from ..engine.qwen_image21.denoiser import Denoiser
from ..engine.qwen_image21.layout import AXES
from ..engine.qwen_image21.model import Prefix
from ..engine.selection import COMPUTE_DTYPES
from .lasting_model import LastingModel
from .lora import Lora, edits_of
from .lora_adapters import Adapters, TakesLoras, checked_strength
from .refusals import FUSED, FusedBlocks, Refusals, refuse
from .sequence import Shapes, prompts_of, split_pictures


class _Marker(nn.Identity):
    """The only parameter. diffusers and accelerate read the model's device and dtype from it, and offload it."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1, device=device, dtype=dtype), requires_grad=False)


class QuickDiTTransformer(Refusals, TakesLoras, QwenImage21Transformer2DModel):
    """Of diffusers' class, or `from_pretrained` would warn of it, but without any of its layers."""

    def __init__(self, denoiser: Denoiser) -> None:
        ModelMixin.__init__(self)
        config = denoiser.config
        self.register_to_config(
            patch_size=1,
            in_channels=config.channels,
            out_channels=config.channels,
            num_layers=config.blocks,
            attention_head_dim=HEAD_DIM,
            num_attention_heads=config.heads,
            context_in_dim=config.context_dim,
            mlp_ratio=config.hidden // config.width,
            axes_dims_rope=AXES,
            eps=EPS,
            causal_condition=True,
        )
        self.transformer_blocks = FusedBlocks(config.blocks)
        self._denoiser, self._model = denoiser, LastingModel(denoiser)
        self._marker, self._adapters = _Marker(denoiser.device, denoiser.dtype), Adapters()
        self._merged: list[tuple[Lora, float]] = []
        self._prefixes: weakref.WeakKeyDictionary[object, Prefix] = weakref.WeakKeyDictionary()  # by `kv_cache`
        self.eval()

    def __repr__(self) -> str:
        return f"<QuickDiT's transformer: {self._denoiser.describe(self._denoiser.selection.attention)}>"

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        img_shapes: Shapes,
        img_mask: Tensor,
        encoder_hidden_states_mask: Tensor | None = None,
        attention_kwargs: dict[str, Any] | None = None,
        kv_cache: object = None,
        kv_cache_mode: str | None = None,
        return_dict: bool = True,
    ) -> Any:
        """hidden_states [B, references and target, channels] -> the target's velocity [B, h * w, channels]."""
        if torch.compiler.is_compiling():
            refuse("torch.compile", FUSED)
        _check_inputs(hidden_states, encoder_hidden_states, timestep)
        if kv_cache_mode not in ((None,) if kv_cache is None else ("extract", "cached")):
            raise ValueError(f"kv_cache_mode must be extract or cached with a kv_cache, else None: {kv_cache_mode!r}")
        self._merge_loras(attention_kwargs or {})
        self._follow_offloading(hidden_states)

        config = self._denoiser.config
        pictures = split_pictures(config, hidden_states, img_shapes)
        if kv_cache_mode != "cached":
            prompts = prompts_of(config, pictures, encoder_hidden_states, img_mask, encoder_hidden_states_mask)
            prefix = self._model.prefix_for(prompts)
            if kv_cache is not None:
                self._prefixes[kv_cache] = prefix
        elif kv_cache in self._prefixes:  # as in diffusers, these steps do not read the prompt again
            prefix = self._prefixes[kv_cache]
        else:
            raise ValueError("QuickDiT has not filled this kv_cache. Call it with kv_cache_mode='extract' first.")
        velocity = self._model.step(prefix, pictures[-1], timestep).flatten(2).mT.to(hidden_states)
        return Transformer2DModelOutput(sample=velocity) if return_dict else (velocity,)

    def _merge_loras(self, attention_kwargs: dict[str, Any]) -> None:
        if unknown := [name for name in attention_kwargs if name != "scale"]:
            refuse(f"the attention_kwargs {unknown}", "It takes only scale, for LoRAs.")
        if (wanted := self._adapters.in_effect(checked_strength(attention_kwargs.get("scale", 1.0)))) != self._merged:
            self._model.set_edits(edits_of(wanted))
            self._merged = wanted

    def _follow_offloading(self, hidden_states: Tensor) -> None:
        """Sequential and group offloading never call `to`. They hook the marker, and send its input to their device."""
        is_offloaded = self._marker.weight.is_meta or _is_group_offload_enabled(self)
        if is_offloaded:
            self._run_on(self._marker(hidden_states).device)
        self._model.stream_everything(is_offloaded)

    def _reset_stateful_cache(self) -> None:
        """The pipeline calls this when it has finished."""
        self._model.end_job()

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to`, `cuda`, `cpu`, `half` and the like all come here."""
        before, denoiser = self._marker.weight, self._denoiser
        after = change(before.detach())
        if after.dtype != denoiser.dtype:
            advice = "Give load_transformer the dtype: torch.bfloat16 or torch.float32."
            refuse(f"a change from {denoiser.dtype} to {after.dtype}", advice)
        if after.is_meta and not before.is_meta:
            refuse("the meta device", "Move it to the CPU to free its VRAM.")
        if after.is_cpu:
            self._free_vram()
        elif not after.is_meta:
            self._run_on(after.device)
        return super()._apply(change, recurse)

    def _free_vram(self) -> None:
        if self._denoiser.device.type != "cpu":
            self._model.free_vram()

    def _run_on(self, device: torch.device) -> None:
        if device.type != "cpu" and device != self._denoiser.device:
            self._model.move_to(device)
            self._prefixes.clear()

    def enable_group_offload(self, onload_device: torch.device | str, *args: Any, **options: Any) -> None:
        """The groups are always our blocks, on our own stream."""
        if options.get("offload_to_disk_path"):
            refuse("offload_to_disk_path", "Its weights wait in RAM. Offload only the other models to disk.")
        super().enable_group_offload(onload_device, *args, **options)
        self._free_vram()


def _check_inputs(*tensors: Tensor) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        refuse("gradients, or any training", "Call it under torch.no_grad().")
    if (dtype := tensors[0].dtype) not in COMPUTE_DTYPES:
        refuse(f"latents in {dtype}", "Load the pipeline with dtype=torch.bfloat16.")
