"""Each way in which a model will not run as its file might lead one to expect."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch

from ...kernels.gpu import CPU
from ..formats import DEFAULT
from ..formats.decoded import FOR_SMALL_CARDS
from ..formats.precision import Precision
from ..log import some
from .checkpoint import Checkpoint
from .layer_reader import Sources


def file_notices(
    checkpoint: Checkpoint, sources: Sources, is_ours: Callable[[str], bool], precision: Precision
) -> list[str]:
    shapes = {layer: shape for stored in sources.values() for layer, shape in stored.items()}
    unread = checkpoint.unread_keys(shapes)
    notices = [f"QuickDiT ignores these tensors of {checkpoint.name}: {some(unread)}"] if unread else []
    return notices + format_notices(checkpoint, list(filter(is_ours, shapes)), precision)


def gguf_notices(
    checkpoint: Checkpoint, precision: Precision, layers_in: Callable[[Precision], Mapping[str, Precision]]
) -> list[str]:
    """People choose a GGUF file by its size, which no longer counts. `layers_in`: those that a precision quantizes."""
    if precision is not DEFAULT or not any(map(checkpoint.is_decoded, checkpoint.entries)):
        return []

    def size_in(chosen: Precision) -> str:
        sizes = {key: 2 * math.prod(entry.shape) for key, entry in checkpoint.entries.items()}
        for layer, kind in layers_in(chosen).items():
            n, k = checkpoint.entries[key := f"{layer}.weight"].shape
            sizes[key] = kind.arranged_bytes(n, k, CPU, torch.bfloat16)
        size = sum(sizes.values())
        return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"

    return [
        f"{checkpoint.name} is a GGUF file. QuickDiT decodes it as it loads, and runs it as {DEFAULT.NAME}, whose "
        f"weights take {size_in(DEFAULT)} whatever the file's size. On a small card, choose the precision "
        f"{FOR_SMALL_CARDS.NAME}, which takes about {size_in(FOR_SMALL_CARDS)}."
    ]


def _format_and_reader(checkpoint: Checkpoint, layer: str) -> str:
    own = checkpoint.own_precision(layer)
    reader = f"precision {own.NAME} reads" if own else "QuickDiT has no kernel for"
    return f"{checkpoint.options(layer)['format']}, which {reader}"


def format_notices(checkpoint: Checkpoint, layers: Sequence[str], precision: Precision) -> list[str]:
    """For the `layers` that will run in `precision`."""
    options, notices = {layer: checkpoint.options(layer) for layer in layers}, list[str]()
    if not precision.QUANTIZES or not any(options.values()):
        return notices
    file, name = checkpoint.name, precision.NAME
    if decoded := [layer for layer in layers if options[layer] and not checkpoint.holds(layer, precision)]:
        formats = ", and as ".join(sorted({_format_and_reader(checkpoint, layer) for layer in decoded}))
        notices.append(
            f"{file} is stored as {formats}. QuickDiT converts it to {name} as it loads. That takes as much "
            f"memory as any {name} model, and the quality is at best the file's."
        )
    if spared := [layer for layer, o in options.items() if not o or o.get("full_precision_matrix_mult")]:
        notices.append(f"QuickDiT runs these layers as {name}, though {file} keeps them unquantized: {some(spared)}")
    return notices
