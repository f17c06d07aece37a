"""QuickDiTReport: what the last job really used, and what `quickdit doctor` says."""

from typing import Any

import comfy.model_management
import torch
from comfy_api.latest import io

from ..engine.doctor.findings import PROBLEMS, Sections, as_text, examine, sections_of
from ..engine.qwen_image21.benchmark.report import add_race
from ..engine.qwen_image21.config import Config
from .common.job_report import IDENTITY, SELECTION, last_job
from .common.messages import show, warn
from .common.progress import progress_bar
from .qwen_image21.model import compute_dtype


def _of_model(model: Any) -> list[str]:
    """Without what the last job's section has said."""
    lines = list(filter(None, (model.get_attachment(key) for key in (IDENTITY, SELECTION))))
    return [line for line in lines or ["It is not from a QuickDiT loader."] if line not in last_job.values()]


def _race(device: torch.device, findings: dict[str, Any], sections: Sections) -> None:
    comfy.model_management.free_memory(1e30, device)  # the race needs about 6 GB
    try:
        add_race(device, findings, sections, progress_bar())
    except RuntimeError as error:  # CUDA's. The rest of the report matters most on such a card
        sections[PROBLEMS].append(f"The race stopped, because CUDA failed: {error}")
    finally:
        comfy.model_management.soft_empty_cache()


class QuickDiTReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuickDiTReport",
            display_name="QuickDiT Report",
            category="QuickDiT",
            description="Says what the last job really used, and checks every kernel on this GPU. For bug reports.",
            inputs=[
                io.Model.Input("model", optional=True, tooltip="Adds which file it is, and why it has its precision."),
                io.AnyType.Input("after", optional=True, tooltip="A sampler's output, so the report comes after it."),
                io.Boolean.Input(
                    "race",
                    default=False,
                    optional=True,
                    tooltip=(
                        "Also times each precision against ComfyUI's own kernels, and names the fastest on your GPU. "
                        "It unloads your models and takes about a minute on every run, so turn it off afterwards."
                    ),
                ),
            ],
            outputs=[io.String.Output(display_name="text")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_inputs: Any) -> float:
        return float("nan")  # equal to nothing, so it always runs

    @classmethod
    def execute(cls, model: Any = None, after: object = None, race: bool = False) -> io.NodeOutput:
        device = comfy.model_management.get_torch_device() if model is None else model.load_device
        findings = examine(device, compute_dtype(device), Config().uses)
        sections = {"Last job": last_job.lines() or ["No job has used QuickDiT since ComfyUI started."]}
        sections |= sections_of(findings) | {"Model": [] if model is None else _of_model(model)}
        if race:
            _race(device, findings, sections)
        for title, lines in sections.items():
            if lines:
                (warn if title == PROBLEMS else show)(as_text({title: lines}))
        text = as_text(sections)
        return io.NodeOutput(text, ui={"text": [text]})
