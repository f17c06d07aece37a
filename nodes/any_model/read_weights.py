"""From a file to the tensors that ComfyUI builds its module from, with the block linears quantized."""

import json
from collections.abc import Container, Iterator

import comfy.model_management
import comfy.utils
import torch
from torch import Tensor

from ...engine.families import LTX, Family, family_of
from ...engine.files.checkpoint import CPU, Checkpoint
from ...engine.files.layer_reader import LayerReader
from ...engine.files.notices import gguf_notices
from ...engine.formats import DEFAULT
from ...engine.formats.precision import Precision, Weight, marker_of
from ...engine.layer_plan import Target, fails_in_comfyui, is_replaced, plan_layers
from ...kernels.gpu import running_on
from ..common.comfyui_loader import why_unreadable
from ..common.messages import warn
from ..common.progress import progress_bar
from .quantized_tensor import as_comfyui_tensor


def _read(checkpoint: Checkpoint, plan: dict[str, Target]) -> Iterator[tuple[str, Weight]]:
    device, progress = comfy.model_management.get_torch_device(), progress_bar()
    comfy.model_management.free_memory(max(kind.LOADING_BYTES * n * k for (n, k), kind in plan.values()), device)
    reader = LayerReader(checkpoint, {layer: {layer: target.shape} for layer, target in plan.items()}, {}, device)
    for done, (layer, target) in enumerate(plan.items(), start=1):
        with running_on(device):
            if target.precision.QUANTIZES:
                weight = reader.quantized(target.precision, layer)
            else:
                weight = target.precision.quantize(reader.floats(layer, torch.bfloat16))
        yield layer, weight
        progress(done, len(plan))


def _mapped(checkpoint: Checkpoint) -> dict[str, Tensor] | None:
    """None if ComfyUI cannot read the file."""
    if checkpoint.is_gguf or why_unreadable(checkpoint.name):
        return None
    try:
        return comfy.utils.load_torch_file(str(path := checkpoint.files.weights[0]))
    except Exception:
        file, _ = next(iter(checkpoint.places.values()))
        if file.end == path.stat().st_size:
            raise
        return None  # without dynamic VRAM, it refuses a file that has bytes after its last tensor


def _other_tensors(checkpoint: Checkpoint, family: Family, plan: Container[str]) -> dict[str, Tensor]:
    """All but those of the layers in `plan`. Where ComfyUI can, it maps them from the file."""
    others = {name: place for name, place in checkpoint.places.items() if not is_replaced(name, plan)}
    tensors, progress, mapped = {}, progress_bar(), _mapped(checkpoint)
    # ComfyUI picks its compute dtype from the stored ones, so it gets fp32 only if it would take that anyway.
    dtype = torch.float32 if comfy.model_management.unet_dtype() == torch.float32 else family.dtype
    for done, (name, (_, key)) in enumerate(others.items(), start=1):
        # By the file's own name for it, since ComfyUI finds the layers of a `scaled_fp8` file by their old names.
        tensors[key.removeprefix(checkpoint.prefix)] = mapped[key] if mapped else checkpoint.read(name, CPU, dtype)
        if not mapped:
            progress(done, len(others))
    return tensors


def _mark(checkpoint: Checkpoint, layer: str, tensors: dict[str, Tensor]) -> None:
    """Makes an unmarked layer one that ComfyUI reads rightly."""
    tensors.pop(f"{layer}.scale_weight", None)
    scale = tensors[f"{layer}.weight_scale"] = checkpoint.read(f"{layer}.weight_scale")
    if fails_in_comfyui(checkpoint, layer):
        tensors[f"{layer}.weight"] = (tensors[f"{layer}.weight"].float() * scale.view(-1, 1)).bfloat16()
        del tensors[f"{layer}.weight_scale"]
    else:
        tensors[f"{layer}.comfy_quant"] = marker_of(checkpoint.options(layer))


def _warn_of_gguf(checkpoint: Checkpoint, family: Family, plan: dict[str, Target]) -> None:
    def layers_in(precision: Precision) -> dict[str, Precision]:
        return {layer: x.precision for layer, x in plan_layers(checkpoint, family, precision, by_name=True).items()}

    if {target.precision for target in plan.values()} == {DEFAULT}:
        for notice in gguf_notices(checkpoint, DEFAULT, layers_in):
            warn(notice)
    if family is LTX and "config" not in checkpoint.metadata:
        warn(f"{checkpoint.name} has lost the `config` in its metadata, so ComfyUI guesses this model's settings.")


def comfyui_tensors(
    checkpoint: Checkpoint, plan: dict[str, Target]
) -> tuple[dict[str, Tensor], dict[str, str], dict[str, Tensor]]:
    """The tensors and metadata, with the layers of `plan` read by us; and the weights that ComfyUI cannot load.

    Those have an empty INT8 weight in their place, since ComfyUI leaves an INT8 layer's input alone.
    """
    family = family_of(checkpoint)
    assert family
    if checkpoint.is_gguf:
        _warn_of_gguf(checkpoint, family, plan)
    tensors, ours = _other_tensors(checkpoint, family, plan), {}
    prefix, metadata = checkpoint.prefix, dict(checkpoint.metadata)
    for layer in checkpoint.unmarked_layers.keys() - plan.keys():
        _mark(checkpoint, layer, tensors)
    if listed := metadata.get("_quantization_metadata"):
        layers = {layer.removeprefix(prefix): marker for layer, marker in json.loads(listed)["layers"].items()}
        metadata["_quantization_metadata"] = json.dumps({"layers": {k: layers[k] for k in layers if k not in plan}})
    for layer, weight in _read(checkpoint, plan) if plan else ():
        if not weight.QUANTIZES:
            (tensors[f"{layer}.weight"],) = weight.map(Tensor.cpu)
            continue
        if not isinstance(weight, DEFAULT):
            ours[layer] = as_comfyui_tensor(weight, shape := plan[layer].shape)
            weight = DEFAULT(torch.zeros((), dtype=torch.int8).expand(shape), torch.ones(shape[0]))
        tensors[f"{layer}.weight"], tensors[f"{layer}.weight_scale"] = weight.codes.cpu(), weight.scale.cpu()[:, None]
        tensors[f"{layer}.comfy_quant"] = weight.marker()
    return tensors, metadata, ours
