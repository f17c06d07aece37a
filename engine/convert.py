"""Writes a model in one of ComfyUI's quantized formats, a layer at a time."""

import hashlib
import os
from pathlib import Path

import torch
from torch import Tensor

from .converted_file import contents_of
from .families import open_model_file
from .files.model_files import ModelFiles
from .files.tensor_file import SUFFIXES, header_bytes
from .formats.precision import Precision
from .hub.atomic_write import publish, require_space, sole_writer
from .hub.pins import check_pin
from .log import OnProgress, logger, unreported

SOURCE_KEY = "quickdit.source_sha256"


def convert(
    files: ModelFiles,
    path: Path,
    precision: Precision,
    sha256: str | None = None,
    on_progress: OnProgress = unreported,
) -> str:
    """Returns the new file's SHA-256. On the CPU and with no date or name inside, so the bytes are always the same."""
    if path.suffix not in SUFFIXES:
        raise ValueError(f"{path} must end in .safetensors")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist")
    stamps = files.stamps()
    with open_model_file(files) as checkpoint, sole_writer(path):
        if os.path.lexists(path):
            raise FileExistsError(f"{path} exists, and QuickDiT never overwrites a file")
        pieces, metadata, notices = contents_of(checkpoint, precision)
        for notice in notices:
            logger.warning(notice)
        entries = {key: entry for piece in pieces for key, entry in piece.entries.items()}
        partial = path.with_name(f"{path.name}.part")
        partial.unlink(missing_ok=True)  # of a conversion that was killed
        require_space(path.parent, total := sum(entry.nbytes for entry in entries.values()))
        header = header_bytes(entries, metadata | {SOURCE_KEY: check_pin(files, sha256, on_progress).sha256})
        digest = hashlib.sha256(header)
        try:
            with partial.open("xb") as file:
                file.write(header)
                for part in (part for piece in pieces for part in piece.read()):
                    data = part.flatten().view(torch.uint8).numpy().data if isinstance(part, Tensor) else part
                    file.write(data)
                    digest.update(data)
                    on_progress(file.tell() - len(header), total)
            files.require_unchanged(stamps)
            publish(partial, path, digest.hexdigest())
        finally:
            partial.unlink(missing_ok=True)
    return digest.hexdigest()
