"""Writes a model as stock's INT8 ConvRot file, a layer at a time."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from .files.checkpoint import CPU, Checkpoint, open_checkpoint
from .files.formats import FLOATS, INT8_MARKER
from .files.hashes import stamp_of
from .files.model_files import ModelFiles
from .files.pins import check_pin
from .files.staging import publish, require_space, sole_writer
from .files.tensor_file import SUFFIXES, TYPES, Entry, header_bytes
from .layers import LayerReader
from .log import logger
from .progress import OnProgress, unreported
from .qwen_image21.config import Config, check_int8_widths, is_block_linear, read_config
from .qwen_image21.notices import file_notices

PRECISIONS = ("int8",)
SOURCE_KEY = "quickdit.source_sha256"
# Padded, as every other tensor's length is, so that those after it stay aligned for readers that map the file.
MARKER = json.dumps(INT8_MARKER).encode().ljust(80)


def convert(files: ModelFiles, path: Path, sha256: str | None = None, on_progress: OnProgress = unreported) -> str:
    """Returns the new file's SHA-256. On the CPU and with no date or name inside, so the bytes are always the same."""
    if path.suffix not in SUFFIXES:
        raise ValueError(f"{path} must end in .safetensors")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist")
    stamps = [stamp_of(source) for source in files.weights]
    with open_checkpoint(files) as checkpoint, sole_writer(path):
        if os.path.lexists(path):
            raise FileExistsError(f"{path} exists, and QuickDiT never overwrites a file")
        config = read_config(checkpoint)
        check_int8_widths(checkpoint, config)
        for notice in file_notices(checkpoint, config, "int8"):
            logger.warning(notice)
        entries, partial = _entries(checkpoint, config), path.with_name(f"{path.name}.part")
        partial.unlink(missing_ok=True)  # of a conversion that was killed
        require_space(path.parent, total := sum(entry.nbytes for entry in entries.values()))
        header = header_bytes(entries, {SOURCE_KEY: check_pin(files, sha256, on_progress).sha256})
        digest = hashlib.sha256(header)
        try:
            with partial.open("xb") as file:
                file.write(header)
                for tensor in _tensors(checkpoint, config, entries):
                    data = tensor.flatten().view(torch.uint8).numpy().data
                    file.write(data)
                    digest.update(data)
                    on_progress(file.tell() - len(header), total)
            if stamps != [stamp_of(source) for source in files.weights]:
                raise ValueError(f"{files.name} changed while it was being converted")
            publish(partial, path, digest.hexdigest())
        finally:
            partial.unlink(missing_ok=True)
    return digest.hexdigest()


def _entries(checkpoint: Checkpoint, config: Config) -> dict[str, Entry]:
    """With the MLP fused, as in the published files."""
    entries = {}
    for layer, shape in config.fused().layer_shapes().items():
        if is_block_linear(layer):
            entries[f"{layer}.weight"] = Entry("I8", shape)
            entries[f"{layer}.weight_scale"] = Entry("F32", (shape[0], 1))
            entries[f"{layer}.comfy_quant"] = Entry("U8", (len(MARKER),))
        else:
            stored_as = checkpoint.entries[f"{layer}.weight"].type
            entries[f"{layer}.weight"] = Entry(stored_as if stored_as in FLOATS else "BF16", shape)
    return entries


def _tensors(checkpoint: Checkpoint, config: Config, entries: dict[str, Entry]) -> Iterator[Tensor]:
    reader = LayerReader(checkpoint, config.sources(), {}, CPU)
    for layer in config.sources():
        if is_block_linear(layer):
            yield from reader.int8(layer)
            yield torch.tensor(list(MARKER), dtype=torch.uint8)
        else:
            yield reader.floats(layer, TYPES[entries[f"{layer}.weight"].type])
