"""ComfyUI's own loader in place of ours: for the precision `comfyui`, and for `auto` where the kernels cannot run."""

from pathlib import Path, PurePath
from typing import Any

import comfy.sd
import comfy.utils
import torch

from ...engine.blocks import require_all_blocks
from ...engine.families import family_of, open_model_file
from ...engine.files.model_files import GGUF_SUFFIX, ModelFiles, index_name
from ...engine.files.tensor_file import SUFFIXES, TensorFile
from ...engine.files.unwritten import IncompleteModel
from .job_report import SELECTION
from .messages import warn
from .model_folders import is_in_checkpoints

PRECISION = "comfyui"
NO_8BIT = (
    f"The precision {PRECISION} uses ComfyUI's own attention, not 8bit. For 8-bit attention, add a QuickDiT Attention "
    "node after this one, or choose another precision. Otherwise set attention to auto."
)


def is_chosen(precision: str) -> bool:
    return str(precision).strip().lower() == PRECISION


def _reads_no_gguf(name: str) -> str:
    return (
        f"{name} is a GGUF file, which ComfyUI's own loader cannot read, so the precision {PRECISION} cannot open it. "
        "Choose the precision auto, or use a safetensors file"
    )


def why_unreadable(name: str) -> str | None:
    """It would take a lone shard for a model, and unpickle a file of another suffix."""
    if index_name(PurePath(name).name):
        return (
            f"{name} belongs to a model in several shards, and the precision {PRECISION} opens only a single file. "
            "Choose another precision, or use a single-file version of the model"
        )
    if PurePath(name).suffix.lower() == GGUF_SUFFIX:
        return _reads_no_gguf(name)
    if PurePath(name).suffix.lower() not in SUFFIXES:
        return (
            f"{name} is not named .safetensors or .sft, so ComfyUI would read it as a pickle, which can run code. "
            "Use a safetensors file"
        )
    return None


def check_contents(files: ModelFiles) -> None:
    """For what ComfyUI would run wrongly without a word."""
    if files.is_gguf:
        raise ValueError(_reads_no_gguf(files.name))
    try:
        with open_model_file(files) as checkpoint:
            require_all_blocks(checkpoint)
            if family_of(checkpoint) and checkpoint.unmarked_fp8_layers:
                warn(
                    f"{files.name} has FP8 weights with scales, but does not mark them as quantized. ComfyUI's own "
                    "loader ignores such scales, so the result will be wrong. Choose the precision auto."
                )
    except IncompleteModel:
        raise
    except ValueError:
        pass  # ComfyUI is less strict than our reader, and its own verdict follows


def _load(path: Path, **comfyui_options: Any) -> Any:
    """Only Load Checkpoint sees the keys beside the model's, such as the one that marks SDXL as v-prediction."""
    keys = comfy.utils.load_torch_file(str(path)) if is_in_checkpoints(path) else {}
    if any(key.startswith("model.diffusion_model.") for key in keys):
        return comfy.sd.load_checkpoint_guess_config(str(path), False, False, **comfyui_options)[0]  # no VAE or CLIP
    return comfy.sd.load_diffusion_model(str(path), **comfyui_options)


def open_with_comfyui(files: ModelFiles, _precision: str, _attention: str, **comfyui_options: Any) -> Any:
    try:
        model = _load(files.weights[0], **comfyui_options)
    except torch.OutOfMemoryError:
        raise  # ComfyUI frees memory when it sees this one
    except Exception as error:
        TensorFile(files.weights[0]).close()  # names a wrong or damaged file. Not before: ComfyUI is less strict
        raise ValueError(
            f"ComfyUI's own loader cannot open {files.name}. Check that it is a diffusion model. If it is a new one, "
            f"update ComfyUI or try the precision auto. ComfyUI says: {error}"
        ) from error
    model.set_attachments(
        SELECTION,
        f"Precision {PRECISION}, attention as ComfyUI chooses. ComfyUI's own loader opened the file.",
    )
    return model
