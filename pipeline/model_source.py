"""From `--model` and `--transformer` to files on this machine."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download

from ..engine.families import open_model_file
from ..engine.files.model_files import find_files, typed_path
from ..engine.hub import catalog
from ..engine.hub.catalog import Download
from ..engine.hub.http_stream import NETWORK_ERRORS
from ..engine.hub.source import Link, read_link, without_quotes
from ..engine.log import logger
from ..engine.qwen_image21.config import read_config
from .pipeline_folder import COMPONENTS, INDEX, check_folder

DEFAULT = "qwen-image-2.1"
_NO_PICKLES = [INDEX, *(f"{name}/*.{kind}" for name in COMPONENTS for kind in ("json", "safetensors", "txt", "jinja"))]


def _published(typed: str) -> catalog.Pipeline:
    """By its name, its repo or a link to that."""
    text = without_quotes(typed).lower().rstrip("/")
    link = read_link(text) or Link(text, "", "", "")
    for name, entry in catalog.pipelines().items():
        if link.repo in (name, entry.repo.lower()):
            if link.file or not (link.revision == "main" or entry.revision.startswith(link.revision)):
                raise ValueError(
                    f"{name} is pinned to the commit {entry.revision[:8]}, and the link is to another or to a part. "
                    "Download that, and give it as --model FOLDER or --transformer FILE"
                )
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
    except (*NETWORK_ERRORS, RuntimeError) as error:  # the hub's Xet client raises the last
        # Its text is not repeated, since that may hold the token or a signed link.
        advice = "Check your connection, your free disk space, HF_TOKEN and HF_HUB_OFFLINE, and try again"
        raise ConnectionError(f"cannot download {entry.repo} ({type(error).__name__}). {advice}") from None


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
        check_folder(folder := _download(entry := _published(model), say))
        return folder, transformer or _transformer_of(entry, unquantized)
    check_folder(folder)
    if transformer or any(path.suffix != ".json" for path in (folder / "transformer").glob("[!.]*")):
        return folder, transformer or folder / "transformer"
    logger.warning(f"{folder} has no transformer, so that of {DEFAULT} runs. For Turbo or another, give --transformer.")
    return folder, _transformer_of(catalog.pipelines()[DEFAULT], unquantized)
