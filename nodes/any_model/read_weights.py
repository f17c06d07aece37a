"""From an LTX file to the tensors that ComfyUI builds its module from, with the block linears quantized."""

import json
import re
from collections import Counter
from collections.abc import Iterator

import comfy.model_management
import comfy.utils
import torch
from torch import Tensor

from ...engine.files.checkpoint import Checkpoint
from ...engine.files.layer_reader import WHOLE_LAYER_WORKSPACE, LayerReader
from ...engine.files.notices import format_notices
from ...engine.formats import Quantized, RotatedInt8
from ...engine.formats.native import WRITERS
from ...engine.formats.stored import FORMATS
from ...engine.single_layers import fits_kernels
from ...kernels.gpu import running_on
from ..common.messages import warn
from .quantized_tensor import as_comfyui_tensor

# Not the attentions' gates, which are narrow and stay float.
BLOCK_LINEAR = re.compile(r"transformer_blocks\.\d+\.\w+\.(to_[qkv]|to_out\.0|net\.0\.proj|net\.2)")
_PARTS = re.compile(r"(.*)\.(weight(_\w+)?|comfy_quant|input_scale|pre_quant_scale|scale_weight|scale_input)")

Shapes = dict[str, tuple[int, ...]]


def is_ltx(checkpoint: Checkpoint) -> bool:
    return {"patchify_proj.weight", "transformer_blocks.0.attn2.to_k.weight"} <= checkpoint.entries.keys()


def readable_linears(checkpoint: Checkpoint) -> Shapes:
    """The block linears that fit our kernels, in a format that we can read."""
    shapes: Shapes = {}
    for key, entry in checkpoint.entries.items():
        if BLOCK_LINEAR.fullmatch(layer := key.removesuffix(".weight")) and len(entry.shape) == 2:
            options = checkpoint.options(layer)
            if stored := FORMATS.get(str(options.get("format", "int8_tensorwise"))):
                shape = (entry.shape[0], entry.shape[1] * 8 // stored.bits)
                if fits_kernels(shape) and not options.get("full_precision_matrix_mult"):
                    checkpoint.checked_parts(layer, shape)
                    shapes[layer] = shape
    return shapes


def files_precision(checkpoint: Checkpoint, shapes: Shapes) -> str | None:
    """That of most of its layers."""
    counts = Counter(filter(None, map(checkpoint.own_precision, shapes)))
    return counts.most_common(1)[0][0] if counts else None


def layers_to_read(checkpoint: Checkpoint, shapes: Shapes, own: str | None, precision: str, by_name: bool) -> Shapes:
    """A quantized file keeps its float layers and, unless a precision is named, those in its lesser formats.

    Layers in int4 are always read, since an older ComfyUI cannot read them.
    """
    if precision == "exact":
        return {layer: shape for layer, shape in shapes.items() if checkpoint.own_precision(layer) == "int4"}
    if not any(map(checkpoint.options, shapes)):
        return shapes
    return {
        layer: shape
        for layer, shape in shapes.items()
        if (checkpoint.options(layer) if by_name else own and checkpoint.own_precision(layer) in (own, "int4"))
        and not precision == checkpoint.own_precision(layer) == "int8"
    }


def _read(checkpoint: Checkpoint, shapes: Shapes, precision: str) -> Iterator[tuple[str, Quantized]]:
    device, progress = comfy.model_management.get_torch_device(), comfy.utils.ProgressBar(len(shapes))
    comfy.model_management.free_memory(WHOLE_LAYER_WORKSPACE * max(n * k for n, k in shapes.values()), device)
    reader = LayerReader(checkpoint, {layer: {layer: shape} for layer, shape in shapes.items()}, {}, device)
    for layer in shapes:
        with running_on(device):
            weight = reader.quantized(precision, layer)
        yield layer, weight
        progress.update(1)


def comfyui_tensors(
    checkpoint: Checkpoint, shapes: Shapes, precision: str
) -> tuple[dict[str, Tensor], dict[str, str], dict[str, Tensor]]:
    """The tensors and metadata, with the layers of `shapes` read by us; and the weights that ComfyUI cannot load.

    Those have an empty INT8 weight in their place, since ComfyUI leaves an INT8 layer's input alone.
    """
    stored, metadata = comfy.utils.load_torch_file(str(checkpoint.files.weights[0]), return_metadata=True)
    prefix, metadata, ours = checkpoint.prefix, dict(metadata or {}), {}
    tensors = {key.removeprefix(prefix): x for key, x in stored.items() if key.startswith(prefix)}
    tensors = {key: x for key, x in tensors.items() if not (part := _PARTS.fullmatch(key)) or part[1] not in shapes}
    if listed := metadata.get("_quantization_metadata"):
        layers = {layer.removeprefix(prefix): marker for layer, marker in json.loads(listed)["layers"].items()}
        metadata["_quantization_metadata"] = json.dumps(
            {"layers": {k: m for k, m in layers.items() if k not in shapes}}
        )
    for notice in format_notices(checkpoint, list(shapes), precision):
        warn(notice)
    for layer, weight in _read(checkpoint, shapes, "int4" if precision == "exact" else precision) if shapes else ():
        if not isinstance(weight, RotatedInt8):
            ours[layer] = as_comfyui_tensor(weight, shapes[layer])
            weight = RotatedInt8(torch.zeros((), dtype=torch.int8).expand(shapes[layer]), torch.ones(shapes[layer][0]))
        tensors[f"{layer}.weight"], tensors[f"{layer}.weight_scale"] = weight.codes.cpu(), weight.scale.cpu()[:, None]
        tensors[f"{layer}.comfy_quant"] = WRITERS["int8"].marker()
    return tensors, metadata, ours
