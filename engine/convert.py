"""Writes a model in one of stock's quantized formats, a layer at a time."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from .files.checkpoint import CPU, Checkpoint, open_checkpoint
from .files.layer_reader import LayerReader
from .files.model_files import ModelFiles
from .files.tensor_file import SUFFIXES, TYPES, Entry, header_bytes
from .formats import CodebookInt4
from .formats.native import MARKER_BYTES, WRITERS
from .formats.stored import FLOATS
from .hub.atomic_write import publish, require_space, sole_writer
from .hub.pins import check_pin
from .log import logger
from .progress import OnProgress, unreported
from .qwen_image21.config import Config, check_quantizable, file_notices, is_block_linear, read_config

SOURCE_KEY = "quickdit.source_sha256"


def convert(
    files: ModelFiles, path: Path, precision: str, sha256: str | None = None, on_progress: OnProgress = unreported
) -> str:
    """Returns the new file's SHA-256. On the CPU and with no date or name inside, so the bytes are always the same."""
    if path.suffix not in SUFFIXES:
        raise ValueError(f"{path} must end in .safetensors")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist")
    stamps = files.stamps()
    with open_checkpoint(files) as checkpoint, sole_writer(path):
        if os.path.lexists(path):
            raise FileExistsError(f"{path} exists, and QuickDiT never overwrites a file")
        config = read_config(checkpoint)
        check_quantizable(checkpoint, config)
        for notice in file_notices(checkpoint, config, precision):
            logger.warning(notice)
        entries, partial = _entries(checkpoint, config, precision), path.with_name(f"{path.name}.part")
        partial.unlink(missing_ok=True)  # of a conversion that was killed
        require_space(path.parent, total := sum(entry.nbytes for entry in entries.values()))
        header = header_bytes(entries, {SOURCE_KEY: check_pin(files, sha256, on_progress).sha256})
        digest = hashlib.sha256(header)
        try:
            with partial.open("xb") as file:
                file.write(header)
                for tensor in _tensors(checkpoint, config, precision, entries):
                    data = tensor.flatten().view(torch.uint8).numpy().data
                    file.write(data)
                    digest.update(data)
                    on_progress(file.tell() - len(header), total)
            if stamps != files.stamps():
                raise ValueError(f"{files.name} changed while it was being converted")
            publish(partial, path, digest.hexdigest())
        finally:
            partial.unlink(missing_ok=True)
    return digest.hexdigest()


def _entries(checkpoint: Checkpoint, config: Config, precision: str) -> dict[str, Entry]:
    """With the MLP fused, as in the published files."""
    entries: dict[str, Entry] = {}
    for layer, shape in config.fused().layer_shapes().items():
        if is_block_linear(layer):
            entries |= {f"{layer}.{part}": entry for part, entry in WRITERS[precision].entries(*shape).items()}
            entries[f"{layer}.comfy_quant"] = Entry("U8", (MARKER_BYTES,))
        else:
            stored_as = checkpoint.entries[f"{layer}.weight"].type
            entries[f"{layer}.weight"] = Entry(stored_as if stored_as in FLOATS else "BF16", shape)
    return entries


def _tensors(checkpoint: Checkpoint, config: Config, precision: str, entries: dict[str, Entry]) -> Iterator[Tensor]:
    reader = LayerReader(checkpoint, config.sources(), {}, CPU)
    for layer in config.sources():
        if is_block_linear(layer):
            weight = reader.quantized(precision, layer)
            if isinstance(weight, CodebookInt4) and len(weight.codebooks.unique(dim=0)) > 1:
                logger.warning("QuickDiT quantizes %s again, since its halves have different codebooks", layer)
                weight = weight.quantize(weight.dequantize())
            yield from WRITERS[precision].tensors(weight)
            yield WRITERS[precision].marker()
        else:
            yield reader.floats(layer, TYPES[entries[f"{layer}.weight"].type])
