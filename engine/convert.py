"""Writes a model in one of ComfyUI's quantized formats, a layer at a time."""

import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from .families import Family, open_model_file
from .files.checkpoint import CPU, Checkpoint
from .files.layer_reader import LayerReader, Sources, joined_shape
from .files.model_files import ModelFiles
from .files.notices import file_notices
from .files.tensor_file import SUFFIXES, TYPES, Entry, header_bytes
from .formats.precision import MARKER_BYTES, Precision
from .formats.stored import FLOATS
from .hub.atomic_write import publish, require_space, sole_writer
from .hub.pins import check_pin
from .log import OnProgress, logger, unreported

SOURCE_KEY = "quickdit.source_sha256"


def convert(
    files: ModelFiles,
    path: Path,
    precision: Precision,
    family: Family,
    sources_of: Callable[[Checkpoint], Sources],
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
        sources = sources_of(checkpoint)
        for notice in file_notices(checkpoint, sources, family.is_ours, precision):
            logger.warning(notice)
        entries, partial = _entries(checkpoint, sources, family, precision), path.with_name(f"{path.name}.part")
        partial.unlink(missing_ok=True)  # of a conversion that was killed
        require_space(path.parent, total := sum(entry.nbytes for entry in entries.values()))
        header = header_bytes(entries, {SOURCE_KEY: check_pin(files, sha256, on_progress).sha256})
        digest = hashlib.sha256(header)
        try:
            with partial.open("xb") as file:
                file.write(header)
                for tensor in _tensors(checkpoint, sources, precision, entries):
                    data = tensor.flatten().view(torch.uint8).numpy().data
                    file.write(data)
                    digest.update(data)
                    on_progress(file.tell() - len(header), total)
            files.require_unchanged(stamps)
            publish(partial, path, digest.hexdigest())
        finally:
            partial.unlink(missing_ok=True)
    return digest.hexdigest()


def _entries(checkpoint: Checkpoint, sources: Sources, family: Family, precision: Precision) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for layer, stored in sources.items():
        shape = joined_shape(stored)
        if family.is_ours(layer):
            parts = precision.STORED[precision.MARKER["format"]].parts(shape[0], shape[1], precision.MARKER)
            entries |= {
                f"{layer}.{part}": Entry(kind, parts[part].shapes[0]) for part, kind in precision.WRITES.items()
            }
            entries[f"{layer}.comfy_quant"] = Entry("U8", (MARKER_BYTES,))
        else:
            stored_as = checkpoint.entries[f"{layer}.weight"].type
            entries[f"{layer}.weight"] = Entry(stored_as if stored_as in FLOATS else "BF16", shape)
    return entries | {key: checkpoint.entries[key] for key in checkpoint.attention_hints}


def _tensors(
    checkpoint: Checkpoint, sources: Sources, precision: Precision, entries: dict[str, Entry]
) -> Iterator[Tensor]:
    reader = LayerReader(checkpoint, sources, {}, CPU)
    for layer in sources:
        if f"{layer}.comfy_quant" in entries:
            yield from (*reader.quantized(precision.for_files(), layer).written(layer), precision.marker())
        else:
            yield reader.floats(layer, TYPES[entries[f"{layer}.weight"].type])
    yield from map(checkpoint.read, checkpoint.attention_hints)
