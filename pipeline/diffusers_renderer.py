"""`generate --model`: diffusers' pipeline around our transformer, within the VRAM that the card has."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from diffusers.hooks import apply_group_offloading
from PIL import Image

from ..engine.log import logger
from ..engine.selection import default_dtype
from ..kernels.gpu import resolve_device, usable_bytes
from . import load_transformer
from .components import load_pipeline, reading
from .jobs import TOKEN_SIDE, Job
from .pictures import Record
from .recipe import Recipe
from .renderer import OnStep, what_runs

GIB = 1 << 30
WORKING_BYTES = 8 * GIB  # what a text encoder that stays on the GPU must leave free
# The offloaded text encoder's largest layer takes 1.2 GiB, and the VAE 2.1 GiB to encode a reference.
ENCODING_BYTES, BYTES_A_REFERENCE = 3 * GIB, GIB // 2
DECODING_BYTES_A_PIXEL = 8000  # the VAE's tensors peak at 6,432, and cuDNN needs a workspace
TILE, TILE_STRIDE = 512, 448  # pixels


class DiffusersRenderer:
    def __init__(self, recipe: Recipe) -> None:
        assert recipe.pipeline
        self.device, self._steps, self._told = resolve_device(None), recipe.steps, set[str]()
        self._pipe = pipe = load_pipeline(recipe.pipeline.path, default_dtype(self.device))
        pipe.set_progress_bar_config(disable=True)
        pipe.vae.to(self.device)  # before the transformer, which takes what is free
        path, sha256 = recipe.transformer
        pipe.transformer = load_transformer(path, recipe.precision, recipe.attention, self.device, sha256=sha256)
        self._place_text_encoder()
        self._load_loras(recipe)

    def __str__(self) -> str:
        return repr(self._pipe.transformer)

    def _load_loras(self, recipe: Recipe) -> None:
        strengths = {f"lora_{index}": strength for index, (_, strength) in enumerate(recipe.loras)}
        for name, ((path, _), _) in zip(strengths, recipe.loras, strict=True):
            with reading(path):
                self._pipe.load_lora_weights(str(path.parent), name, weight_name=path.name, use_safetensors=True)
        if strengths:
            self._pipe.set_adapters(list(strengths), list(strengths.values()))

    def _free_bytes(self) -> float:
        return usable_bytes(self.device)

    def _tell_once(self, notice: str) -> None:
        if notice not in self._told:
            self._told.add(notice)
            logger.warning(notice)

    def _place_text_encoder(self) -> None:
        encoder = self._pipe.text_encoder
        if self._free_bytes() >= sum(weight.nbytes for weight in encoder.parameters()) + WORKING_BYTES:
            encoder.to(self.device)
            return
        self._tell_once("The text encoder does not fit in VRAM, so its layers are copied from RAM for each prompt.")
        # It would warn of every layer that only a reference needs. They load when one comes.
        logging.getLogger("diffusers.hooks.group_offloading").setLevel(logging.ERROR)
        # With a stream, diffusers keeps the weights in RAM and need not copy them back.
        apply_group_offloading(encoder, self.device, offload_type="leaf_level", use_stream=True, low_cpu_mem_usage=True)

    def _make_room(self, nbytes: int) -> bool:
        """Whether there is that much now. The transformer comes back by itself."""
        if self._free_bytes() < nbytes:
            self._pipe.transformer.to("cpu")
        return self._free_bytes() >= nbytes

    def _prepare_to_decode(self, pixels: int) -> None:
        if not self._make_room(pixels * DECODING_BYTES_A_PIXEL):
            self._tell_once("The VAE decodes in tiles to fit in VRAM, which changes the picture slightly.")
            self._pipe.vae.enable_tiling(TILE, TILE, TILE_STRIDE, TILE_STRIDE)

    def render(self, job: Job, references: Sequence[Image.Image], on_step: OnStep) -> tuple[Image.Image, Record]:
        def after_step(pipe: Any, step: int, _timestep: object, tensors: dict[str, Any]) -> dict[str, Any]:
            on_step()
            if step == pipe.num_timesteps - 1:
                self._prepare_to_decode(tensors["latents"].shape[1] * TOKEN_SIDE**2)
            return tensors

        pipe, (width, height) = self._pipe, job.size or (None, None)
        pipe.vae.disable_tiling()
        self._make_room(ENCODING_BYTES + len(references) * BYTES_A_REFERENCE)
        try:
            pixels = pipe(
                job.prompt,
                image=list(references) or None,
                width=width,
                height=height,
                num_inference_steps=self._steps,
                generator=torch.Generator().manual_seed(job.seed),  # on the CPU, so that every card has the same noise
                callback_on_step_end=after_step,
                output_type="np",
            ).images
        except Exception:  # diffusers tidies up only after a success
            pipe.vae.clear_cache()
            pipe.maybe_free_model_hooks()
            raise
        if not np.isfinite(pixels).all():  # they would become black
            raise FloatingPointError("the VAE gave NaN or infinity. Its file may be damaged, so download it again")
        (picture,) = pipe.image_processor.numpy_to_pil(pixels)
        return picture, what_runs(pipe.transformer._denoiser) | {"tiled_vae": pipe.vae.use_tiling}
