"""For the sweep over ComfyUI's nodes: a Qwen-Image-2.1 that is not ours, and inputs that need another model's files."""

from unittest.mock import MagicMock

import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers
from safetensors.torch import load_file

from .newer_comfyui import StockModule
from .registry import node


class ByDiffusers(StockModule):
    """It runs ComfyUI's wrappers, but none of its patches, and takes no references."""

    def __init__(self, path):
        from diffusers import QwenImage21Transformer2DModel  # slow to import

        super().__init__(torch.float32)
        model = QwenImage21Transformer2DModel(num_layers=2, num_attention_heads=2, context_in_dim=48)
        model.load_state_dict(load_file(path))
        self._model = lambda **inputs: model.to(inputs["timestep"].device)(**inputs).sample

    def forward(self, x, timestep, context, transformer_options, **_others):
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, transformer_options)
        executor = WrapperExecutor.new_class_executor(self._forward, self, wrappers)
        return executor.execute(x, timestep, context, None, None, transformer_options)

    def _forward(self, x, timestep, context, *_others):
        tokens = x[0, 0].numel()
        is_image = torch.arange(context.shape[1] + tokens // 4, device=x.device) >= context.shape[1]
        inputs = {"hidden_states": x.flatten(2).mT, "encoder_hidden_states": context, "timestep": timestep}
        layout = {"img_shapes": [[(1, *x.shape[2:])]] * len(x), "img_mask": is_image.expand(len(x), -1)}
        return self._model(**inputs, **layout)[:, -tokens:].mT.reshape(x.shape)


@node("MODEL", model="MODEL", name="STRING")
def StandInByDiffusers(model, name):
    """For a model from ComfyUI's own loader."""
    model.model.diffusion_model = ByDiffusers(folder_paths.get_full_path("diffusion_models", name))
    return model


@node("*", kind="STRING")
def StandInInput(kind):
    if kind == "LORA_MODEL":
        return load_file(folder_paths.get_full_path("loras", "sweep.safetensors"))
    if kind == "MODEL_PATCH":
        module = torch.nn.Linear(1, 1)
        vars(module).update(additional_in_dim=0, process_input_latent_image=lambda latent: latent)
        return ModelPatcher(module, torch.device("cpu"), torch.device("cpu"))
    if kind == "VAE":
        return MagicMock(
            encode=lambda _: torch.zeros(1, 16, 2, 2), audio_sample_rate=8, spacial_compression_encode=lambda: 8
        )
    known = {
        "CLIP": None,
        "IMAGE": torch.zeros(1, 16, 16, 3),
        "AUDIO": {"waveform": torch.zeros(1, 2, 8), "sample_rate": 8},
    }
    return known.get(kind, MagicMock())
