"""Which layers of a family's file we read ourselves, and into what. The others stay as the file has them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Container
from typing import NamedTuple

from .families import Family
from .files.checkpoint import Checkpoint
from .formats import DEFAULT, STORED_FORMATS
from .formats.exact import FloatWeight
from .formats.int8 import FinelyRotatedInt8
from .formats.precision import Precision
from .single_layers import fits_kernels

Shapes = dict[str, tuple[int, ...]]
_PARTS = re.compile(r"(.*)\.(weight(_\w+)?|comfy_quant|input_scale|pre_quant_scale|scale_weight|scale_input)")


class Target(NamedTuple):
    shape: tuple[int, ...]
    precision: Precision


def is_replaced(key: str, plan: Container[str]) -> bool:
    """Whether a tensor is a part of the weight of a layer in `plan`. A bias is not."""
    part = _PARTS.fullmatch(key)
    return part is not None and part[1] in plan


def _bits(checkpoint: Checkpoint, layer: str) -> int | None:
    """Of a quantized layer in a format that we can read."""
    stored = STORED_FORMATS.get(str(checkpoint.options(layer).get("format")))
    return stored.bits if stored else None


def matrices(checkpoint: Checkpoint, is_wanted: Callable[[str], bool]) -> Shapes:
    """Those in a format that we can read, with their shapes once they are unpacked."""
    shapes: Shapes = {}
    for key, entry in checkpoint.entries.items():
        if key.endswith(".weight") and len(entry.shape) == 2 and is_wanted(layer := key.removesuffix(".weight")):
            bits = _bits(checkpoint, layer) if checkpoint.options(layer) else 8  # floats are not packed either
            if bits:
                shapes[layer] = entry.shape[0], entry.shape[1] * 8 // bits
    return shapes


def readable_linears(checkpoint: Checkpoint, family: Family) -> Shapes:
    """The block linears that fit our kernels."""
    shapes: Shapes = {}
    for layer, shape in matrices(checkpoint, family.is_ours).items():
        if fits_kernels(shape) and not checkpoint.options(layer).get("full_precision_matrix_mult"):
            checkpoint.checked_parts(layer, shape)
            shapes[layer] = shape
    return shapes


def kept_in_full_precision(checkpoint: Checkpoint, family: Family) -> set[str]:
    """The block linears that would fit our kernels, but that are float or marked to be multiplied as floats."""
    fitting = (layer for layer, shape in matrices(checkpoint, family.is_ours).items() if fits_kernels(shape))
    return {x for x in fitting if not (options := checkpoint.options(x)) or options.get("full_precision_matrix_mult")}


def files_precision(checkpoint: Checkpoint, linears: Shapes) -> Precision | None:
    """That of most of its layers."""
    counts = Counter(filter(None, map(checkpoint.own_precision, linears)))
    return counts.most_common(1)[0][0] if counts else None


def fails_in_comfyui(checkpoint: Checkpoint, layer: str) -> bool:
    """On a GPU its FP8 kernels take only one scale, and sizes in multiples of 16. Unmarked files heed neither."""
    if layer not in checkpoint.unmarked_fp8_layers:
        return False
    weight, scale = (checkpoint.entries[f"{layer}.{part}"].shape for part in ("weight", "weight_scale"))
    return math.prod(scale) > 1 or any(size % 16 for size in weight)


def _linears(checkpoint: Checkpoint, linears: Shapes, precision: Precision, by_name: bool) -> dict[str, Target]:
    """A quantized file keeps its float layers and, unless a precision is named, those in its lesser formats."""
    own, is_float_file = files_precision(checkpoint, linears), not any(map(checkpoint.options, linears))

    def read_as(layer: str) -> Precision | None:
        held = checkpoint.own_precision(layer)
        only_by_us = held is not None and not held.OLD_COMFYUI_READS
        if not precision.QUANTIZES:
            return held if only_by_us else None  # `exact` widens it for each product
        is_taken = checkpoint.options(layer) if by_name else own and (held is own or only_by_us)
        is_changed = is_taken and not precision is held is DEFAULT
        return precision if is_float_file or is_changed or fails_in_comfyui(checkpoint, layer) else None

    return {layer: Target(shape, kind) for layer, shape in linears.items() if (kind := read_as(layer))}


def _is_packed(checkpoint: Checkpoint, layer: str) -> bool:
    return (_bits(checkpoint, layer) or 8) < 8


def _loads_as_floats(checkpoint: Checkpoint, layer: str) -> bool:
    """In a model with quantized layers, ComfyUI widens an FP8 weight that has no scale."""
    return f"{layer}.weight_scale" not in checkpoint.entries or fails_in_comfyui(checkpoint, layer)


def _modulation(checkpoint: Checkpoint, family: Family, narrows_floats: bool, keeps_narrow: bool) -> dict[str, Target]:
    """Never in fewer than 8 bits, since 4 add grain. ComfyUI runs it: it has a kernel for products of one row.

    keeps_narrow: what the file has in FP8 or quantized by GGUF should not grow to 16 bits.
    """
    targets = {}
    for layer, shape in matrices(checkpoint, family.is_modulation).items():
        is_narrow = checkpoint.options(layer) or checkpoint.is_decoded(f"{layer}.weight")
        narrows = (narrows_floats or (keeps_narrow and is_narrow)) and _loads_as_floats(checkpoint, layer)
        if narrows or _is_packed(checkpoint, layer):
            fitting = [kind for kind in (DEFAULT, FinelyRotatedInt8) if not shape[1] % kind.ROTATION]
            if fitting or _is_packed(checkpoint, layer):
                targets[layer] = Target(shape, fitting[0] if fitting else FloatWeight)
    return targets


def _packed_outer_layers(checkpoint: Checkpoint) -> dict[str, Target]:
    """ComfyUI takes a model's widths from their shapes, which packing has shortened."""
    shapes = matrices(checkpoint, lambda layer: not re.search(r"\.\d+\.", layer) and _is_packed(checkpoint, layer))
    return {layer: Target(shape, FloatWeight) for layer, shape in shapes.items()}


def plan_layers(checkpoint: Checkpoint, family: Family, precision: Precision, by_name: bool) -> dict[str, Target]:
    """by_name: the user chose the precision, and did not leave it to the file."""
    linears = _linears(checkpoint, readable_linears(checkpoint, family), precision, by_name)
    modulation = _modulation(checkpoint, family, by_name and precision.BITS < 8, precision.QUANTIZES and bool(linears))
    return _packed_outer_layers(checkpoint) | modulation | linears
