"""QuickDiTDemo: the built-in model as MODEL, CLIP and VAE, so that the rest of its graph is stock nodes."""

from typing import Any, NoReturn

import comfy.utils
from comfy.patcher_extension import WrappersMP
from comfy_api.latest import io
from torch import Tensor

from ..demo import MODEL_PATH, PICTURE_SIDE, codec, prompts
from ..engine.files.model_files import find_files
from ..engine.qwen_image21.inputs import check_shape
from .common.inputs import attention_input, precision_input
from .common.job_report import identify
from .common.messages import show, warn
from .qwen_image21.load import open_qwen_image21

SIZE = f"{PICTURE_SIDE} x {PICTURE_SIDE}"


class NotInTheDemo(AttributeError):
    """An AttributeError, since ComfyUI also asks with `hasattr`."""


class _DemoClip:
    def tokenize(self, text: str, **_options: Any) -> prompts.Request:
        return prompts.parse(text)

    def encode_from_tokens_scheduled(self, request: prompts.Request, **_options: Any) -> list[list[Any]]:
        if request.notice:
            warn(request.notice)
        return [[prompts.encode(request), {"pooled_output": None}]]

    def __getattr__(self, _name: str) -> NoReturn:
        raise NotInTheDemo(
            "The demo's CLIP cannot work with this node, because it has no weights. Link it straight to CLIP Text "
            "Encode. For a LoRA, use the Load LoRA node that takes only a model."
        )


class _DemoVae:
    def encode(self, pixels: Tensor, **_tiling: Any) -> Tensor:
        if pixels.shape[1:3] != (PICTURE_SIDE, PICTURE_SIDE):
            show(f"The demo cropped and scaled this {pixels.shape[2]} x {pixels.shape[1]} picture to {SIZE}.")
            scaled = comfy.utils.common_upscale(pixels.movedim(3, 1), PICTURE_SIDE, PICTURE_SIDE, "area", "center")
            pixels = scaled.movedim(1, 3)
        return codec.encode(pixels)

    def decode(self, latent: Tensor, **_tiling: Any) -> Tensor:
        check_shape("the latent", latent, ["B", codec.CHANNELS, "h", "w"], ". Is it from the demo model?")
        return codec.decode(latent)

    def spacial_compression_encode(self) -> int:
        return codec.PATCH

    def temporal_compression_decode(self) -> None:
        """It has no frames."""

    encode_tiled, decode_tiled, spacial_compression_decode = encode, decode, spacial_compression_encode

    def __getattr__(self, _name: str) -> NoReturn:
        raise NotInTheDemo("The demo's VAE cannot work with this node. It only encodes and decodes pictures.")


def _warn_of_limits(sample: Any, noise: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    height, width = (side * codec.PATCH for side in noise.shape[-2:])
    if (height, width) != (PICTURE_SIDE, PICTURE_SIDE):
        warn(f"The demo model was trained at {SIZE} only, and this is {width} x {height}.")
    if "easycache" in sample.class_obj.model_options["transformer_options"]:  # LazyCache's key too
        warn("The demo model cannot skip steps, so EasyCache or LazyCache may leave noise. Remove that node here.")
    return sample(noise, *args, **kwargs)


class QuickDiTDemo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuickDiTDemo",
            display_name="QuickDiT Demo Model",
            category="QuickDiT",
            description=(
                f"A tiny built-in model, not Qwen-Image-2.1, that draws {SIZE} pictures "
                f"through the same engine. It knows {prompts.VOCABULARY}."
            ),
            inputs=[precision_input(), attention_input()],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def execute(cls, precision: str, attention: str) -> io.NodeOutput:
        model = open_qwen_image21(find_files(MODEL_PATH), precision, attention)
        model.add_wrapper(WrappersMP.OUTER_SAMPLE, _warn_of_limits)
        identify(model, "QuickDiT's built-in demo model.")
        return io.NodeOutput(model, _DemoClip(), _DemoVae())
