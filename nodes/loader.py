"""QuickDiTLoader: the node that replaces Load Diffusion Model."""

from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sd
import folder_paths
from comfy_api.latest import io

from ..engine.files.checkpoint import open_checkpoint
from ..engine.files.pins import check_pin
from ..kernels.operations import launch_problem
from .inputs import attention_input, precision_input
from .notices import warn
from .patcher import load_patcher

FOLDER = "diffusion_models"


class QuickDiTLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuickDiTLoader",
            display_name="QuickDiT Loader",
            category="QuickDiT",
            description="Runs Qwen-Image-2.1 on fused INT8 kernels. Use it in place of Load Diffusion Model.",
            inputs=[
                io.Combo.Input(
                    "unet_name",
                    options=folder_paths.get_filename_list(FOLDER),
                    tooltip="A Qwen-Image-2.1 safetensors file, in bf16 or INT8 ConvRot.",
                ),
                precision_input(),
                attention_input(),
                io.String.Input("sha256", default="", tooltip="If set, a file with another SHA-256 is refused."),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def validate_inputs(cls, unet_name: str | None) -> bool | str:
        try:
            if unet_name is not None:  # a linked input has no value yet
                _find(unet_name)
        except FileNotFoundError as error:
            return str(error)
        return True

    @classmethod
    def fingerprint_inputs(cls, unet_name: str | None = None, **_other_inputs: Any) -> object:
        """Makes ComfyUI load again when the file is replaced."""
        if unet_name is None:
            return None
        status = _find(unet_name).stat()
        return status.st_size, status.st_mtime_ns

    @classmethod
    def execute(cls, unet_name: str, precision: str, attention: str, sha256: str) -> io.NodeOutput:
        path, device = _find(unet_name), comfy.model_management.get_torch_device()
        if precision == "auto" and (problem := launch_problem(device)):
            return io.NodeOutput(_hand_over(path, attention, sha256, problem))
        return io.NodeOutput(load_patcher(path, precision, attention, sha256))


def _find(unet_name: str) -> Path:
    """Only among the files that ComfyUI lists, and with either slash, since workflows travel between systems."""
    wanted = str(unet_name).strip().replace("\\", "/")
    for name in folder_paths.get_filename_list(FOLDER):
        if name.replace("\\", "/") == wanted:
            return Path(folder_paths.get_full_path_or_raise(FOLDER, name))
    raise FileNotFoundError(f"{wanted!r} is not in ComfyUI's {FOLDER} folders")


def _hand_over(path: Path, attention: str, sha256: str, problem: str) -> Any:
    with open_checkpoint(path):  # proves that it is no pickle, which the stock loader would open
        check_pin(path, sha256)
    try:
        model = comfy.sd.load_diffusion_model(str(path))
    except Exception as error:
        warn(f"QuickDiT tried ComfyUI's own loader, which cannot open {path.name}: {error}")
    else:
        warn(f"QuickDiT handed {path.name} to ComfyUI's own loader, because its kernels cannot run here: {problem}")
        return model
    return load_patcher(path, "auto", attention, sha256="")  # the pin holds already
