"""QuickDiTHubLoader: the loader for a model that a workflow names by its download."""

from pathlib import Path
from typing import Any

from comfy.model_management import InterruptProcessingException
from comfy_api.latest import io

from ..engine.files.model_files import GGUF_SUFFIX
from ..engine.hub import catalog
from ..engine.hub.download import CANCELLED, fetch
from ..engine.hub.source import from_catalog, from_fields
from ..engine.qwen_image21.config import Config
from .common import comfyui_loader
from .common.file_changes import changes_of
from .common.inputs import attention_input, precision_input
from .common.messages import show, warn, while_running
from .common.model_folders import FOLDER, place_of
from .common.progress import progress_bar
from .open_model import load_pinned
from .qwen_image21.model import latent_format_for

CUSTOM = "custom"
DEFAULT = "qwen_image_2.1_int8_convrot"


def _download_for(model: str, repo: str, file: str, revision: str, sha256: str) -> catalog.Download:
    if model != CUSTOM:
        if (repo + file + revision).strip():
            raise ValueError(f"Set model to '{CUSTOM}' to use repo, file and revision, or empty them to use {model}")
        return from_catalog(model, sha256)
    download = from_fields(repo, file, revision, sha256)
    is_model = ".safetensors" in download.file or download.file.lower().endswith(GGUF_SUFFIX)
    if not download.target.startswith(f"{FOLDER}/") or not is_model:
        raise ValueError(f"{download.file} is not a diffusion model")
    return download


def _fetch(download: catalog.Download, path: Path) -> None:
    if path.exists():
        return fetch(download, path, progress_bar(), warn)
    if "Qwen-Image-2.1" in download.repo:
        latent_format_for(Config())  # an old ComfyUI fails before the download
    try:
        with while_running(download.announcement):
            fetch(download, path, progress_bar(), warn)
    except InterruptProcessingException:
        show(CANCELLED)
        raise


class QuickDiTHubLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        names = [name for name, download in catalog.downloads().items() if download.target.startswith(f"{FOLDER}/")]
        fields = {
            "repo": "For custom: such as Comfy-Org/Qwen-Image-2.1, or a link to the file.",
            "file": "For custom: its path in the repo. If the model comes in several files, name any one.",
            "revision": "For custom: the commit's 40 hexadecimal digits.",
            "sha256": "For custom: the SHA-256 on the file's page. A download with another hash is refused.",
        }
        return io.Schema(
            node_id="QuickDiTHubLoader",
            display_name="QuickDiT Hub Loader",
            category="QuickDiT",
            description=(
                "Downloads a pinned model from Hugging Face once, verifies it, and runs it as the QuickDiT Loader "
                "does. Qwen-Image-2.1 is under the Qwen Research License, and LTX-2.5 is gated under its own."
            ),
            inputs=[
                io.Combo.Input(
                    "model", options=[*names, CUSTOM], default=DEFAULT, tooltip="A published model, of 7 to 42 GB."
                ),
                *(io.String.Input(name, default="", tooltip=tooltip) for name, tooltip in fields.items()),
                precision_input(with_comfyui=True),
                attention_input(),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> int:
        return changes_of(tuple(inputs.get(name) for name in ("model", "repo", "file", "sha256")))

    @classmethod
    def execute(
        cls, model: str, repo: str, file: str, revision: str, sha256: str, precision: str, attention: str
    ) -> io.NodeOutput:
        download = _download_for(model, repo, file, revision, sha256)
        if comfyui_loader.is_chosen(precision) and (reason := comfyui_loader.why_unreadable(download.file)):
            raise ValueError(reason)
        _fetch(download, path := place_of(download.target))
        return load_pinned((model, repo, file, sha256), path, precision, attention, download.sha256)
