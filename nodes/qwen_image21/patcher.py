"""Lets ComfyUI move the engine's weights, and takes over patching them: its own way is silently wrong on INT8."""

import math
from typing import Any, NoReturn

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ..common.lora_checks import PREFIX
from ..common.messages import warn
from ..common.progress import progress_bar
from ..common.refusals import refuse
from .hooks import IGNORED
from .lora import checked_patches, edits_of

_AROUND_CALLS = (WrappersMP.OUTER_SAMPLE, WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL)


class QuickDiTPatcher(ModelPatcher):
    """Clones share one denoiser, so each brings it up to date with its own patches before it runs."""

    def model_size(self) -> int:
        """A prefix in RAM does not count, or ComfyUI would make room for all that were ever computed."""
        return self.model.denoiser.weights.nbytes + self.model.diffusion_model.cache.resident_bytes

    def add_patches(self, patches: dict[Any, Any], *args: Any, **kwargs: Any) -> list[Any]:
        ours, restated = checked_patches(patches, self.model)
        super().add_patches(restated, *args, **kwargs)
        return ours

    def _fit(self, budget: float) -> None:
        """The prefix cache gives way first, unless the Cache node wants it on the GPU."""
        weights, cache, job = self.model.denoiser.weights, self.model.diffusion_model.cache, self.model.job
        cache.fit(budget - (weights.slots_if_streamed if job.cache_device == "gpu" else weights.nbytes))
        weights.fit(min(budget - cache.resident_bytes, self.model.weights_cap))

    def _refuse_others_changes(self) -> None:
        if hooked := [key for patches in self.hook_patches.values() for key in patches]:
            refuse("hook LoRAs, which the Create Hook nodes make", hooked)
        if self.weight_wrapper_patches:
            refuse("weight wrappers, which some LoRA and quantizing nodes add", self.weight_wrapper_patches)
        for name in self.object_patches:
            self._check_object_patch(name)

    def _check_object_patch(self, name: str) -> None:
        layer = name.removeprefix(PREFIX).removesuffix(".forward")
        if name.split(".")[0] == "diffusion_model" and layer not in self.model.diffusion_model.stock_layers.names:
            refuse("replacing a part of the model, as block caches and some attention nodes do", [name])

    def may_hook_layers(self) -> bool:
        """Before a job, to keep VRAM for that. A wrapper may put hooks on for one call, but ComfyUI's caches do not."""
        wrappers = {key for kind in _AROUND_CALLS for key in self.wrappers.get(kind, {})} - {"easycache", "lazycache"}
        patched = any(name.startswith(PREFIX) for name in self.object_patches)
        return bool(self.injections or wrappers or patched or "model_function_wrapper" in self.model_options)

    def _bring_up_to_date(self, budget: float | None = None) -> None:
        """By default within the VRAM that the weights have."""
        self._refuse_others_changes()
        denoiser, weights = self.model.denoiser, self.model.denoiser.weights
        weights.set_edits(edits_of(self.patches, denoiser.config))
        (cache := self.model.diffusion_model.cache).drop_stale()
        if weights.absent:
            budget = weights.planned_bytes + weights.slot_bytes + cache.resident_bytes if budget is None else budget
            # On a full card, the last parts wait in RAM while the room is needed for building.
            room = weights.resident_bytes + comfy.model_management.get_free_memory(denoiser.device)
            weights.fit(min(budget, room - weights.workspace_bytes))
            weights.complete(denoiser.ops, progress_bar())
        if budget is not None:
            self._fit(budget)

    def load(
        self,
        device_to: torch.device | None = None,
        lowvram_model_memory: float = 0,
        force_patch_weights: bool = False,
        full_load: bool = False,
    ) -> None:
        self.model.denoiser.move_to(device_to or self.load_device)
        super().load(device_to, full_load=True)  # none of our weights are its to move; it runs the callbacks
        self.model.current_weight_patches_uuid = None  # or other patches would first send every weight to RAM
        self._bring_up_to_date(math.inf if full_load else lowvram_model_memory)

    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        """ComfyUI skips `load` for a model that is all there, whichever clone's patches it holds."""
        loaded = super().partially_load(*args, **kwargs)
        self._bring_up_to_date()
        return loaded

    def partially_unload(self, device_to: torch.device, memory_to_free: float = 0, *_args: Any, **_kwargs: Any) -> int:
        before = self.loaded_size()
        self._fit(before - memory_to_free)
        return before - self.loaded_size()

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        super().unpatch_model(device_to, unpatch_weights)
        if unpatch_weights:
            self._fit(0)

    def pre_run(self) -> None:
        self._bring_up_to_date()
        super().pre_run()
        # ControlNet has us loaded again in the middle of a job, by a call that knows nothing of the job's needs.
        weights = self.model.denoiser.weights
        self.model.weights_cap = weights.planned_bytes + weights.slot_bytes
        weights.review_ram()

    def cleanup(self) -> None:
        self.model.diffusion_model.end_job()
        self.model.weights_cap = math.inf
        self.model.denoiser.weights.review_ram()
        super().cleanup()

    def add_object_patch(self, name: str, obj: object) -> None:
        if name.rpartition(".")[0] == "diffusion_model" and isinstance(obj, str):  # stock's module reads no such text
            return warn(f"{IGNORED} the setting {name}, which a node made for another kind of model.")
        self._check_object_patch(name)  # now, because applying it would fail on a missing attribute before `pre_run`
        super().add_object_patch(name, obj)

    def set_model_compute_dtype(self, dtype: torch.dtype | None) -> None:
        if dtype not in (None, own := self.model.denoiser.dtype):
            warn(f"QuickDiT ignores Model Compute Dtype, and computes in {own}. For float32, start with --fp32-unet.")

    def add_wrapper_with_key(self, wrapper_type: str, key: str | None, wrapper: object) -> None:
        if key == "torch.compile":
            refuse("torch.compile, as by TorchCompileModel, which its fused kernels do not need")
        super().add_wrapper_with_key(wrapper_type, key, wrapper)

    def patch_weight_to_device(self, key: str, *_args: Any, **_kwargs: Any) -> NoReturn:
        refuse("reading or patching a weight, as nodes that train or export a model do", [key])

    def model_state_dict(self, filter_prefix: str | None = None) -> dict[str, Any]:
        if filter_prefix == PREFIX:  # as asked for their values; the rest of ComfyUI wants only names and shapes
            refuse("reading the weights, as for extracting a LoRA")
        return super().model_state_dict(filter_prefix)

    def get_key_patches(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        refuse("merging models, as the ModelMerge nodes do")

    def state_dict_for_saving(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        refuse("saving the model, as ModelSave and Save Checkpoint do")
