"""What a converted file holds: the layers as the loader would make them, and the rest as the source has it."""

import json
import math
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from .families import QWEN_IMAGE_21, Family
from .files.checkpoint import COMFYUI_PREFIXES, Checkpoint
from .files.layer_reader import LayerReader, joined_shape
from .files.notices import file_notices, format_notices
from .files.tensor_file import CPU, TYPES, Entry, TensorFile
from .formats.exact import FloatWeight
from .formats.precision import MARKER_BYTES, Precision, marker_of
from .formats.stored import FLOATS, Options
from .known_family import known_family, second_copies
from .layer_plan import Target, fails_in_comfyui, is_replaced, matrices, plan_layers
from .log import some
from .qwen_image21.config import quantizable_sources

Data = Iterable[Tensor | bytes]
COPIED_BYTES = 16 << 20  # at a time
LISTED_MARKERS = "_quantization_metadata"
_STALE_METADATA = re.compile(r"hash|sha\d|md5|checksum|quant", re.IGNORECASE)


class Piece(NamedTuple):
    """Some tensors, which are not read until they are written."""

    entries: dict[str, Entry]
    read: Callable[[], Data]

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.values())


class Contents(NamedTuple):
    pieces: list[Piece]
    metadata: dict[str, str]
    notices: list[str]


def _layer(reader: LayerReader, layer: str, target: Target, prefix: str = "", float_type: str = "BF16") -> Piece:
    shape, precision = target
    if not precision.QUANTIZES:
        entry = Entry(float_type, shape)
        return Piece({f"{prefix}{layer}.weight": entry}, lambda: [reader.floats(layer, TYPES[float_type])])
    parts = precision.STORED[precision.MARKER["format"]].parts(shape[0], shape[1], precision.MARKER)
    entries = {part: Entry(kind, parts[part].shapes[0]) for part, kind in precision.WRITES.items()}
    entries["comfy_quant"] = Entry("U8", (MARKER_BYTES,))
    return Piece(
        {f"{prefix}{layer}.{part}": entry for part, entry in entries.items()},
        lambda: [*reader.quantized(precision.for_files(), layer).written(layer), precision.marker()],
    )


def _copy(name: str, file: TensorFile, key: str) -> Piece:
    def read() -> Data:
        if file.is_quantized(key):  # by GGUF
            return (rows.to(TYPES[file.entries[key].type]) for rows in file.in_batches(key, CPU))
        span = file.spans[key]
        return (file.bytes_at(at, min(COPIED_BYTES, span.stop - at)) for at in span[::COPIED_BYTES])

    return Piece({name: file.entries[key]}, read)


def _marker(layer: str, options: Options) -> Piece:
    marker = marker_of(options)
    return Piece({f"{layer}.comfy_quant": Entry("U8", (len(marker),))}, lambda: [marker])


def _of_qwen_image21(checkpoint: Checkpoint, precision: Precision) -> Contents:
    """Only what our engine reads, with the MLP fused. People have pinned these bytes, so they must not change."""
    sources = quantizable_sources(checkpoint)
    reader, pieces = LayerReader(checkpoint, sources, {}, CPU), []
    for layer, stored in sources.items():
        if QWEN_IMAGE_21.is_ours(layer):
            pieces.append(_layer(reader, layer, Target(joined_shape(stored), precision)))
        else:
            stored_as, target = checkpoint.entries[f"{layer}.weight"].type, Target(joined_shape(stored), FloatWeight)
            pieces.append(_layer(reader, layer, target, float_type=stored_as if stored_as in FLOATS else "BF16"))
    pieces += [_copy(key, *checkpoint.places[key]) for key in checkpoint.attention_hints]
    return Contents(pieces, {}, file_notices(checkpoint, sources, QWEN_IMAGE_21.is_ours, precision))


def _markers_to_add(checkpoint: Checkpoint) -> dict[str, Options]:
    """Each of ComfyUI's loaders finds a marker tensor. The older ways to mark a layer depend on the keys' prefix."""
    markers = dict(checkpoint.unmarked_layers)
    if flag := checkpoint.entries.get("scaled_fp8"):
        in_float = {"full_precision_matrix_mult": True} if math.prod(flag.shape) == 2 else {}
        scaled = (key.removesuffix(".weight_scale") for key in checkpoint.entries if key.endswith(".weight_scale"))
        markers |= {x: {**checkpoint.options(x), **in_float} for x in scaled if f"{x}.weight" in checkpoint.entries}
    listed = json.loads(checkpoint.metadata[LISTED_MARKERS])["layers"] if LISTED_MARKERS in checkpoint.metadata else {}
    return markers | {layer.removeprefix(checkpoint.prefix): options for layer, options in listed.items()}


def _of_family(checkpoint: Checkpoint, family: Family, precision: Precision) -> Contents:
    checkpoint.attention_hints  # noqa: B018 (refuses a damaged one, as the loader would)
    widened = matrices(checkpoint, partial(fails_in_comfyui, checkpoint))
    plan = {layer: Target(shape, FloatWeight) for layer, shape in widened.items()}
    plan |= plan_layers(checkpoint, family, precision, by_name=True)
    prefix = checkpoint.prefix if checkpoint.prefix in COMFYUI_PREFIXES else COMFYUI_PREFIXES[0]

    dropped, places = second_copies(checkpoint, family), dict[str, tuple[TensorFile, str]]()
    places |= {key: (file, key) for key, file in checkpoint.other_parts.items()}
    places |= {prefix + x: at for x, at in checkpoint.places.items() if x != "scaled_fp8" and not is_replaced(x, plan)}
    kept = {name: _copy(name, file, key) for name, (file, key) in places.items() if key not in dropped}
    for layer, options in _markers_to_add(checkpoint).items():
        name = prefix + layer if f"{layer}.weight" in checkpoint.entries else layer
        if f"{name}.weight" in kept:
            kept[f"{name}.comfy_quant"] = _marker(name, options)
    reader = LayerReader(checkpoint, {layer: {layer: target.shape} for layer, target in plan.items()}, {}, CPU)
    pieces = [*kept.values(), *(_layer(reader, layer, target, prefix) for layer, target in plan.items())]
    pieces.sort(key=lambda piece: -math.gcd(piece.nbytes, 8))  # so that each is aligned to its type in a mapped file

    metadata = {key: value for key, value in checkpoint.metadata.items() if not _STALE_METADATA.search(key)}
    notices = _family_notices(checkpoint, family, precision, plan)
    if dropped:
        notices.append(f"QuickDiT leaves out a second copy of the model, which no loader runs: {some(sorted(dropped))}")
    return Contents(pieces, metadata, notices)


def _family_notices(checkpoint: Checkpoint, family: Family, precision: Precision, plan: dict[str, Target]) -> list[str]:
    layers = [key.removesuffix(".weight") for key in checkpoint.entries if key.endswith(".weight")]
    linears = list(filter(family.is_ours, layers))
    read = [layer for layer in linears if layer in plan and plan[layer].precision is precision]
    left = [x for x in linears if x not in read and (x in plan or checkpoint.own_precision(x) is not precision)]
    cause = "the file keeps them in full precision, or in a format or a size that QuickDiT's kernels do not take"
    if len(left) == len(linears):
        raise checkpoint.error(f"QuickDiT can convert none of its layers to {precision.NAME}, because {cause}.")
    notices = [f"QuickDiT does not convert these layers, because {cause}: {some(left)}"] if left else []
    return format_notices(checkpoint, read, precision) + notices


def contents_of(checkpoint: Checkpoint, precision: Precision) -> Contents:
    family = known_family(checkpoint)
    if family is QWEN_IMAGE_21:
        return _of_qwen_image21(checkpoint, precision)
    return _of_family(checkpoint, family, precision)
