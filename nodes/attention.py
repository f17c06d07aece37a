"""QuickDiTAttention: our 8-bit attention for any model."""

from typing import Any

from comfy_api.latest import io

from ..engine.selection import attention_checks
from ..kernels.attention.workspace import LONGEST
from ..kernels.operations import launch_problem
from ..kernels.selfcheck import require
from .common.attention_override import MIN_TOKENS, SLOT, override_attention
from .common.messages import warn
from .qwen_image21.module import ATTENTION_OPTION
from .qwen_image21.patcher import QuickDiTPatcher


class QuickDiTAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuickDiTAttention",
            display_name="QuickDiT Attention",
            category="QuickDiT",
            description=(
                "Speeds up large pictures and long videos by running a model's attention in 8 bits. After a job, it "
                "shows how many calls were sped up."
            ),
            inputs=[
                io.Model.Input("model", tooltip="The model on its way to the sampler, from any loader."),
                io.Int.Input(
                    "min_tokens",
                    default=MIN_TOKENS,
                    min=0,
                    max=LONGEST,
                    optional=True,
                    tooltip=(
                        "Attention over fewer tokens than this stays as it is, because 8 bits would gain little. "
                        "0 takes the value that suits your GPU."
                    ),
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, min_tokens: int = MIN_TOKENS) -> io.NodeOutput:
        model = model.clone()
        if problem := launch_problem(model.load_device):
            warn(f"QuickDiT leaves this model's attention as it is, because its kernels cannot run here: {problem}")
        elif isinstance(model, QuickDiTPatcher):
            denoiser = model.model.denoiser
            for check in attention_checks(denoiser.dtype, has_rope=True):
                require(denoiser.ops, denoiser.device, check)
            model.model_options["transformer_options"].pop(SLOT, None)  # the last node wins, as in that slot
            model.model_options["transformer_options"][ATTENTION_OPTION] = "8bit"
        else:
            override_attention(model, min_tokens)
        return io.NodeOutput(model)
