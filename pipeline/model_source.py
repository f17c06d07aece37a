"""From `--model` and `--transformer` to files on this machine."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download

from ..engine.families import open_model_file
from ..engine.files.model_files import find_files, read_json, typed_path
from ..engine.hub import catalog
from ..engine.hub.catalog import Download
from ..engine.hub.http_stream import NETWORK_ERRORS
from ..engine.log import in_one_line
from ..engine.qwen_image21.config import read_config
from .recipe import COMPONENTS, INDEX

PIPELINE_CLASS, DEFAULT = "QwenImage21Pipeline", "qwen-image-2.1"
_NO_PICKLES = [INDEX, *(f"{name}/*.{kind}" for name in COMPONENTS for kind in ("json", "safetensors", "txt", "jinja"))]


def _published(typed: str) -> catalog.Pipeline:
    """By its name, its repo or a link to that."""
    wanted = typed.strip().strip('"').lower().rstrip("/").removeprefix("https://").removeprefix("huggingface.co/")
    for name, entry in catalog.pipelines().items():
        if wanted in (name, entry.repo.lower()):
            return entry
    names = " or ".join(catalog.pipelines())
    raise FileNotFoundError(f"--model must be {names}, or a folder that has diffusers' {INDEX}")


def _download(entry: catalog.Pipeline, say: Callable[[str], None]) -> Path:
    """Into Hugging Face's cache, where diffusers itself would put it."""
    request: dict[str, Any] = {"repo_id": entry.repo, "revision": entry.revision, "allow_patterns": _NO_PICKLES}
    try:
        snapshot_download(**request, local_files_only=True)
    except errors.LocalEntryNotFoundError:
        say(
            f"Downloading the text encoder and the VAE at revision {entry.revision[:8]}, about 18 GB, into Hugging "
            f"Face's cache, under the {entry.licence} of https://huggingface.co/{entry.repo}"
        )
    try:
        return Path(snapshot_download(**request))
    except NETWORK_ERRORS as error:
        advice = "Check your connection and your free disk space, and try again"
        raise ConnectionError(f"cannot download {entry.repo} ({in_one_line(error)}). {advice}") from None


def _transformer_of(entry: catalog.Pipeline, unquantized: bool) -> Download:
    downloads = catalog.downloads()
    if unquantized:
        return next(x for x in downloads.values() if x.repo == entry.repo and x.file.startswith("transformer/"))
    return downloads[entry.transformer]


def find_model(
    model: str, transformer: Path | None, say: Callable[[str], None], unquantized: bool = False
) -> tuple[Path, Path | Download]:
    """The pipeline's folder, and its transformer, which may have to be downloaded."""
    if transformer:
        with open_model_file(find_files(transformer)) as checkpoint:
            read_config(checkpoint)  # before a long download
    if not ((folder := typed_path(model)) / INDEX).is_file():
        entry = _published(model)
        return _download(entry, say), transformer or _transformer_of(entry, unquantized)
    if (found := read_json(folder / INDEX).get("_class_name")) != PIPELINE_CLASS:
        raise ValueError(f"{folder} holds a {found}, and generate runs only a {PIPELINE_CLASS}")
    if missing := [name for name in COMPONENTS if not (folder / name).is_dir()]:
        raise FileNotFoundError(f"{folder} lacks the folders {', '.join(missing)}. Download the whole pipeline")
    if any(path.suffix != ".json" for path in (folder / "transformer").glob("[!.]*")):
        return folder, transformer or folder / "transformer"
    return folder, transformer or _transformer_of(catalog.pipelines()[DEFAULT], unquantized)


def own_steps(folder: Path) -> int | None:
    """Turbo's pipeline has a schedule, which diffusers follows whatever number it is given."""
    return len(read_json(folder / INDEX).get("sample_sigmas") or ()) or None
