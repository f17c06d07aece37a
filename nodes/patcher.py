"""Lets ComfyUI move the engine's weights, and keeps it from patching them: its own way is silently wrong on INT8."""

import math
from pathlib import Path
from typing import Any, NoReturn

import comfy.model_management
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher

from ..engine.files.checkpoint import open_checkpoint
from ..engine.loading import DTYPES, load_denoiser
from ..engine.qwen_image21.config import read_config
from .host_model import QuickDiTModel, latent_format_for
from .notices import warn
from .refusals import check_patcher, is_inside_denoiser, refuse

GIB = 2**30


class QuickDiTPatcher(ModelPatcher):
    def model_size(self) -> int:
        return self.model.denoiser.weights.nbytes

    def _fit(self, budget: float) -> None:
        weights = self.model.denoiser.weights
        try:
            weights.fit(budget)
        finally:
            self.model.model_loaded_weight_memory = weights.resident_bytes
            self.model.model_lowvram = 0 < weights.resident_bytes < weights.nbytes

    def load(
        self,
        device_to: torch.device | None = None,
        lowvram_model_memory: float = 0,
        force_patch_weights: bool = False,
        full_load: bool = False,
    ) -> None:
        denoiser = self.model.denoiser
        denoiser.move_to(device_to or self.load_device)
        super().load(device_to, full_load=True)  # none of our weights are its to move; it runs the callbacks
        self._fit(math.inf if full_load else lowvram_model_memory - 2 * denoiser.weights.largest_part_bytes)

    def partially_unload(self, device_to: torch.device, memory_to_free: float = 0, *_args: Any, **_kwargs: Any) -> int:
        before = self.loaded_size()
        self._fit(before - memory_to_free)
        return before - self.loaded_size()

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        super().unpatch_model(device_to, unpatch_weights)
        if unpatch_weights:
            self._fit(0)

    def pre_run(self) -> None:
        check_patcher(self)
        super().pre_run()
        if (streamed := self.model_size() - self.loaded_size()) > 0:
            warn(
                f"QuickDiT is short of VRAM: {streamed / GIB:.2f} of {self.model_size() / GIB:.2f} GiB of weights are "
                "copied from RAM on every step. The picture is the same, but it takes longer."
            )

    def cleanup(self) -> None:
        self.model.diffusion_model.end_job()
        super().cleanup()

    def add_object_patch(self, name: str, obj: object) -> None:
        if is_inside_denoiser(name):  # now, because applying it would fail on a missing attribute before `pre_run`
            refuse("object patches", [name])
        super().add_object_patch(name, obj)

    def add_wrapper_with_key(self, wrapper_type: str, key: str | None, wrapper: object) -> None:
        if key == "torch.compile":
            refuse("torch.compile, which its fused kernels do not need")
        super().add_wrapper_with_key(wrapper_type, key, wrapper)

    def patch_weight_to_device(self, key: str, *_args: Any, **_kwargs: Any) -> NoReturn:
        refuse("reading or patching a weight", [key])

    def get_key_patches(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        refuse("merging models")

    def state_dict_for_saving(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        refuse("saving the model")


def load_patcher(path: Path, precision: str, attention: str, sha256: str, **_host_options: Any) -> QuickDiTPatcher:
    with open_checkpoint(path) as checkpoint:
        config = read_config(checkpoint)
    latent_format_for(config)  # a host that is too old fails now, not after the weights are read

    device = comfy.model_management.get_torch_device()
    dtype = comfy.model_management.unet_dtype(device, supported_dtypes=list(DTYPES))
    if dtype not in DTYPES:
        warn(f"QuickDiT computes in bfloat16, not in the {dtype} that ComfyUI was started with.")
        dtype = torch.bfloat16
    # Room for the one block that is prepared on the GPU at a time, and for quantizing it.
    block_elements = config.width * (4 * config.width + 3 * config.hidden)
    comfy.model_management.free_memory(2 * block_elements * dtype.itemsize, device)
    progress = comfy.utils.ProgressBar(config.blocks)
    denoiser = load_denoiser(
        path,
        precision,
        attention,
        device,
        dtype,
        sha256,
        resident=False,
        on_progress=progress.update_absolute,
        warn=warn,
    )
    patcher = QuickDiTPatcher(QuickDiTModel(denoiser), device, torch.device("cpu"))
    patcher.cached_patcher_init = (load_patcher, (path, precision, attention, sha256))
    return patcher
