"""QuickDiTLoader: the node that replaces Load Diffusion Model."""

from typing import Any

from comfy_api.latest import io

from ..engine.hub.pins import OtherFile
from .common.file_changes import changes_of
from .common.inputs import attention_input, precision_input
from .common.model_folders import find_model, listed_models
from .open_model import load_pinned


class QuickDiTLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuickDiTLoader",
            display_name="QuickDiT Loader",
            category="QuickDiT",
            description=(
                "Use it in place of Load Diffusion Model. It runs Qwen-Image, LTX, MiniMax H3, Z-Image, Wan, Krea 2 "
                "and Flux on quantized kernels, and hands any other model to ComfyUI's own loader."
            ),
            inputs=[
                io.Combo.Input(
                    "unet_name",
                    options=listed_models(),
                    tooltip="The model's safetensors or GGUF file. If it comes in several files, pick any one.",
                ),
                precision_input(with_comfyui=True),
                attention_input(),
                io.String.Input(
                    "sha256",
                    default="",
                    tooltip="Run once, then press Pin. Or paste a file's SHA-256. Any other file is then refused.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def validate_inputs(cls, unet_name: str | None) -> bool | str:
        try:
            if unet_name is not None:  # a linked input has no value yet
                find_model(unet_name)
        except FileNotFoundError as error:
            return str(error)
        return True

    @classmethod
    def fingerprint_inputs(cls, unet_name: str | None = None, **_other_inputs: Any) -> int:
        return changes_of((unet_name,))

    @classmethod
    def execute(cls, unet_name: str, precision: str, attention: str, sha256: str) -> io.NodeOutput:
        try:
            return load_pinned((unet_name,), find_model(unet_name), precision, attention, sha256)
        except OtherFile as error:
            raise ValueError(f"{error} To accept this file, press Unpin or empty sha256, run, and press Pin.") from None
