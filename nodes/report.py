"""QuickDiTReport: what `quickdit doctor` says, with a model's identity and what the last job really used."""

from typing import Any

import comfy.model_management
from comfy_api.latest import io

from ..engine.doctor.findings import as_text, examine
from ..engine.qwen_image21.config import Config
from .common.job_report import IDENTITY, SELECTION, last_job
from .common.messages import show
from .qwen_image21.model import compute_dtype


def _of_model(model: Any) -> list[str]:
    lines = [model.get_attachment(key) for key in (IDENTITY, SELECTION)]
    return list(filter(None, lines)) or ["It is not from a QuickDiT loader."]


class QuickDiTReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuickDiTReport",
            display_name="QuickDiT Report",
            category="QuickDiT",
            description="Checks every kernel on this GPU, and says what the last job really used. For bug reports.",
            inputs=[
                io.Model.Input("model", optional=True, tooltip="Adds which file it is, and why it has its precision."),
                io.AnyType.Input("after", optional=True, tooltip="A sampler's output, so the report comes after it."),
            ],
            outputs=[io.String.Output(display_name="text")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_inputs: Any) -> float:
        return float("nan")  # equal to nothing, so it always runs

    @classmethod
    def execute(cls, model: Any = None, after: object = None) -> io.NodeOutput:
        device = comfy.model_management.get_torch_device() if model is None else model.load_device
        sections = {} if model is None else {"Model": _of_model(model)}
        sections["Last job"] = list(last_job.values()) or ["No job has used QuickDiT since ComfyUI started."]
        text = as_text(examine(device, compute_dtype(device), Config().uses), sections)
        show(text)
        return io.NodeOutput(text, ui={"text": [text]})
