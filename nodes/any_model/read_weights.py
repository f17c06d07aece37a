"""From a file to the tensors that ComfyUI builds its module from, with the block linears quantized."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

import comfy.model_management
import comfy.utils
import torch
from torch import Tensor

from ...engine.families import Family
from ...engine.files.checkpoint import CPU, Checkpoint
from ...engine.files.layer_reader import LayerReader
from ...engine.files.notices import format_notices
from ...engine.files.tensor_file import TensorFile
from ...engine.formats import DEFAULT, STORED_FORMATS
from ...engine.formats.precision import Precision, Weight, marker_of
from ...engine.single_layers import fits_kernels
from ...kernels.gpu import running_on
from ..common.messages import warn
from ..common.progress import progress_bar
from .quantized_tensor import as_comfyui_tensor

_PARTS = re.compile(r"(.*)\.(weight(_\w+)?|comfy_quant|input_scale|pre_quant_scale|scale_weight|scale_input)")

Shapes = dict[str, tuple[int, ...]]


def readable_linears(checkpoint: Checkpoint, family: Family) -> Shapes:
    """The block linears that fit our kernels, in a format that we can read."""
    shapes: Shapes = {}
    for key, entry in checkpoint.entries.items():
        if family.is_ours(layer := key.removesuffix(".weight")) and len(entry.shape) == 2:
            options = checkpoint.options(layer)
            if stored := STORED_FORMATS.get(str((options or DEFAULT.MARKER)["format"])):  # floats are not packed either
                shape = (entry.shape[0], entry.shape[1] * 8 // stored.bits)
                if fits_kernels(shape) and not options.get("full_precision_matrix_mult"):
                    checkpoint.checked_parts(layer, shape)
                    shapes[layer] = shape
    return shapes


def files_precision(checkpoint: Checkpoint, shapes: Shapes) -> Precision | None:
    """That of most of its layers."""
    counts = Counter(filter(None, map(checkpoint.own_precision, shapes)))
    return counts.most_common(1)[0][0] if counts else None


def _fails_in_comfyui(checkpoint: Checkpoint, layer: str) -> bool:
    """On a GPU its FP8 kernels take only one scale, and sizes in multiples of 16. Unmarked files heed neither."""
    if layer not in checkpoint.unmarked_fp8_layers:
        return False
    weight, scale = (checkpoint.entries[f"{layer}.{part}"].shape for part in ("weight", "weight_scale"))
    return math.prod(scale) > 1 or any(size % 16 for size in weight)


def layers_to_read(
    checkpoint: Checkpoint, shapes: Shapes, own: Precision | None, precision: Precision, by_name: bool
) -> Shapes:
    """A quantized file keeps its float layers and, unless a precision is named, those in its lesser formats."""

    def is_read(layer: str) -> bool:
        held = checkpoint.own_precision(layer)
        only_by_us = held is not None and not held.OLD_COMFYUI_READS
        if not precision.QUANTIZES:
            return only_by_us
        is_taken = checkpoint.options(layer) if by_name else own and (held is own or only_by_us)
        return (bool(is_taken) and not precision is held is DEFAULT) or _fails_in_comfyui(checkpoint, layer)

    is_float_file = precision.QUANTIZES and not any(map(checkpoint.options, shapes))
    return {layer: shape for layer, shape in shapes.items() if is_float_file or is_read(layer)}


def _read(checkpoint: Checkpoint, shapes: Shapes, precision: Precision) -> Iterator[tuple[str, Weight]]:
    device, progress = comfy.model_management.get_torch_device(), progress_bar()
    comfy.model_management.free_memory(precision.LOADING_BYTES * max(n * k for n, k in shapes.values()), device)
    reader = LayerReader(checkpoint, {layer: {layer: shape} for layer, shape in shapes.items()}, {}, device)
    for done, layer in enumerate(shapes, start=1):
        with running_on(device):
            own = checkpoint.own_precision(layer)  # which `exact` keeps too, and widens for each product
            weight = reader.quantized(own if own and not precision.QUANTIZES else precision, layer)
        yield layer, weight
        progress(done, len(shapes))


def _other_tensors(checkpoint: Checkpoint, shapes: Shapes) -> dict[str, Tensor]:
    """All but those of the layers of `shapes`."""
    path, prefix = checkpoint.files.weights[0], checkpoint.prefix
    with closing(TensorFile(path)) as file:
        names = {key.removeprefix(prefix): key for key in file.entries if key.startswith(prefix)}
        names = {name: key for name, key in names.items() if not (x := _PARTS.fullmatch(name)) or x[1] not in shapes}
        try:
            stored = comfy.utils.load_torch_file(str(path))
        except Exception:
            if file.end == path.stat().st_size:
                raise
            # Without dynamic VRAM, ComfyUI refuses a file that has bytes after its last tensor.
            stored = {key: file.read(key, CPU) for key in names.values()}
    return {name: stored[key] for name, key in names.items()}


def _mark(checkpoint: Checkpoint, layer: str, tensors: dict[str, Tensor]) -> None:
    """Makes an unmarked layer one that ComfyUI reads rightly."""
    tensors.pop(f"{layer}.scale_weight", None)
    scale = tensors[f"{layer}.weight_scale"] = checkpoint.read(f"{layer}.weight_scale")
    if _fails_in_comfyui(checkpoint, layer):
        tensors[f"{layer}.weight"] = (tensors[f"{layer}.weight"].float() * scale.view(-1, 1)).bfloat16()
        del tensors[f"{layer}.weight_scale"]
    else:
        tensors[f"{layer}.comfy_quant"] = marker_of(checkpoint.options(layer))


def comfyui_tensors(
    checkpoint: Checkpoint, shapes: Shapes, precision: Precision
) -> tuple[dict[str, Tensor], dict[str, str], dict[str, Tensor]]:
    """The tensors and metadata, with the layers of `shapes` read by us; and the weights that ComfyUI cannot load.

    Those have an empty INT8 weight in their place, since ComfyUI leaves an INT8 layer's input alone.
    """
    tensors, ours = _other_tensors(checkpoint, shapes), {}
    prefix, metadata = checkpoint.prefix, dict(checkpoint.metadata)
    for layer in checkpoint.unmarked_layers.keys() - shapes.keys():
        _mark(checkpoint, layer, tensors)
    if listed := metadata.get("_quantization_metadata"):
        layers = {layer.removeprefix(prefix): marker for layer, marker in json.loads(listed)["layers"].items()}
        metadata["_quantization_metadata"] = json.dumps({"layers": {k: layers[k] for k in layers if k not in shapes}})
    for notice in format_notices(checkpoint, list(shapes), precision):
        warn(notice)
    for layer, weight in _read(checkpoint, shapes, precision) if shapes else ():
        if not isinstance(weight, DEFAULT):
            ours[layer] = as_comfyui_tensor(weight, shapes[layer])
            weight = DEFAULT(torch.zeros((), dtype=torch.int8).expand(shapes[layer]), torch.ones(shapes[layer][0]))
        tensors[f"{layer}.weight"], tensors[f"{layer}.weight_scale"] = weight.codes.cpu(), weight.scale.cpu()[:, None]
        tensors[f"{layer}.comfy_quant"] = DEFAULT.marker()
    return tensors, metadata, ours
