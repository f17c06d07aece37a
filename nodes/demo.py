"""QuickDiTDemo: the built-in model as MODEL, CLIP and VAE, so that the rest of its graph is stock nodes."""

from collections.abc import Callable
from typing import Any

from comfy.patcher_extension import WrappersMP
from comfy_api.latest import io
from torch import Tensor

from ..demo import MODEL_PATH, PICTURE_SIDE, codec, prompts
from ..engine.files.model_files import find_files
from ..engine.qwen_image21.inputs import check_shape
from .common.inputs import attention_input, precision_input
from .common.job_report import IDENTITY
from .common.messages import warn
from .qwen_image21.load import open_qwen_image21


class _DemoClip:
    def tokenize(self, text: str, **_options: Any) -> prompts.Request:
        return prompts.parse(text)

    def encode_from_tokens_scheduled(self, request: prompts.Request, **_options: Any) -> list[list[Any]]:
        if request.notice:
            warn(request.notice)
        return [[prompts.encode(request), {"pooled_output": None}]]


class _DemoVae:
    def encode(self, pixels: Tensor) -> Tensor:
        return codec.encode(pixels)

    def decode(self, latent: Tensor, **_options: Any) -> Tensor:
        check_shape("the latent", latent, ["B", codec.CHANNELS, "h", "w"], ". Is it from the demo model?")
        return codec.decode(latent)

    def spacial_compression_encode(self) -> int:
        return codec.PATCH

    spacial_compression_decode = spacial_compression_encode


def _warn_of_other_sizes(sample: Callable[..., Tensor], noise: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    height, width = (side * codec.PATCH for side in noise.shape[-2:])
    if (height, width) != (PICTURE_SIDE, PICTURE_SIDE):
        warn(f"The demo model was trained at {PICTURE_SIDE} x {PICTURE_SIDE} only, and this is {width} x {height}.")
    return sample(noise, *args, **kwargs)


class QuickDiTDemo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuickDiTDemo",
            display_name="QuickDiT Demo Model",
            category="QuickDiT",
            description=(
                f"A tiny built-in model, not Qwen-Image-2.1, that draws {PICTURE_SIDE} x {PICTURE_SIDE} pictures "
                f"through the same engine. It knows {prompts.VOCABULARY}."
            ),
            inputs=[precision_input(), attention_input()],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def execute(cls, precision: str, attention: str) -> io.NodeOutput:
        model = open_qwen_image21(find_files(MODEL_PATH), precision, attention)
        model.add_wrapper(WrappersMP.OUTER_SAMPLE, _warn_of_other_sizes)
        model.set_attachments(IDENTITY, "It is the built-in demo model.")
        return io.NodeOutput(model, _DemoClip(), _DemoVae())
