"""LTX-2.5 as ComfyUI's own module, with our kernels under its INT8 linears and its attention.

The weights stay in ComfyUI's layers and in its format, so its LoRAs and its offloading work as ever.
"""

import json
import re
from functools import partial
from typing import Any

import comfy.model_management
import comfy.sd
import comfy.utils
import torch
import torch.nn.functional as F
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

from ..engine.convert import MARKER
from ..engine.files.checkpoint import Checkpoint, open_checkpoint
from ..engine.files.formats import FLOATS
from ..engine.files.model_files import ModelFiles
from ..engine.host_layers import fits_int8_kernels, in_row_panels, int8_linear
from ..engine.layers import LayerReader
from ..engine.log import logger, some
from ..kernels.formats.int8 import RotatedInt8
from ..kernels.hadamard import GROUP
from ..kernels.operations import launch_problem
from .attention_override import override_attention
from .notices import warn
from .tally import Tally

# Not the attentions' gates, which are narrow and stay float.
_BLOCK_LINEAR = re.compile(r"transformer_blocks\.\d+\.\w+\.(to_[qkv]|to_out\.0|net\.0\.proj|net\.2)")
_WIDENED = "weights that it widened to float, as it does for a LoRA in low VRAM or another compute dtype"
_HOST_PREFIXES = ("", "model.diffusion_model.")


def is_ltx(checkpoint: Checkpoint) -> bool:
    return {"patchify_proj.weight", "transformer_blocks.0.attn2.to_k.weight"} <= checkpoint.entries.keys()


def _quantize_(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> None:
    """Turns a float file's tensors into those of stock's INT8 file. A quantized file keeps its own choices."""
    weights = {key.removesuffix(".weight"): entry for key, entry in checkpoint.entries.items()}
    linears = {layer: entry for layer, entry in weights.items() if _BLOCK_LINEAR.fullmatch(layer)}
    if any(entry.type not in FLOATS for entry in linears.values()):
        return
    sources = {layer: {layer: entry.shape} for layer, entry in linears.items() if fits_int8_kernels(entry.shape)}
    device, progress = comfy.model_management.get_torch_device(), comfy.utils.ProgressBar(len(sources))
    comfy.model_management.free_memory(4 * max(entry.nbytes for entry in linears.values()), device)
    reader = LayerReader(checkpoint, sources, {}, device)
    for layer in sources:
        (codes, scale), stem = reader.int8(layer), checkpoint.prefix + layer
        tensors[f"{stem}.weight"], tensors[f"{stem}.weight_scale"] = codes.cpu(), scale.cpu()[:, None]
        tensors[f"{stem}.comfy_quant"] = torch.tensor(list(MARKER), dtype=torch.uint8)
        progress.update(1)


def _strip_prefix_(prefix: str, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    kept = {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
    tensors.clear()
    tensors.update(kept)
    if listed := metadata.get("_quantization_metadata"):
        layers = {layer.removeprefix(prefix): marker for layer, marker in json.loads(listed)["layers"].items()}
        metadata["_quantization_metadata"] = json.dumps({"layers": layers})


def _rotated_int8(weight: Tensor) -> RotatedInt8 | None:
    if not isinstance(weight, QuantizedTensor) or weight._layout_cls != "TensorWiseINT8Layout":
        return None
    params = weight._params
    rearranged = getattr(params, "transposed", False) or getattr(params, "tiled", False)
    if rearranged or not params.convrot or params.convrot_groupsize != GROUP or not fits_int8_kernels(weight.shape):
        return None
    return RotatedInt8(weight._qdata, params.scale.float().flatten().expand(len(weight)).contiguous())


def _multiply(tally: Tally, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Takes the place of a layer's last step, after ComfyUI has fetched and patched its weight."""
    rotated = _rotated_int8(weight)
    if rotated and not x.requires_grad:
        tally.taken += 1
        return int8_linear(x, rotated, bias)
    tally.passed_on["training" if rotated else _WIDENED] += 1
    return F.linear(x, weight, bias)


def _multiply_in_float(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight.dequantize() if isinstance(weight, QuantizedTensor) else weight, bias)


def swap_layers(model: nn.Module, precision: str, tally: Tally) -> list[str]:
    """Returns the block linears that our kernels cannot take."""
    left = []
    module: Any
    for name, module in model.named_modules():
        if _BLOCK_LINEAR.fullmatch(name) and module.weight is None:
            raise ValueError(f"{name}.weight is missing from the model's file")
        if name.startswith("transformer_blocks.") and name.endswith((".ff", ".audio_ff")):
            # Not its own `forward`: that cycle would keep a dropped model's weights, and a host may fuse the last
            # layer there, past our kernel.
            module.forward = partial(in_row_panels, module.net)
        elif precision == "exact":
            if isinstance(getattr(module, "weight", None), QuantizedTensor):
                module._forward = _multiply_in_float
        elif _BLOCK_LINEAR.fullmatch(name):
            if _rotated_int8(module.weight) and not module._full_precision_mm:
                module._forward = partial(_multiply, tally)
            else:
                left.append(name)
    return left


def open_ltx(files: ModelFiles, precision: str, attention: str, **host_options: Any) -> Any:
    tensors, metadata = comfy.utils.load_torch_file(str(files.weights[0]), return_metadata=True)
    with open_checkpoint(files) as checkpoint:
        if precision == "int8":
            _quantize_(checkpoint, tensors)
        if checkpoint.prefix not in _HOST_PREFIXES:
            _strip_prefix_(checkpoint.prefix, tensors, metadata or {})
        linears = sum(bool(_BLOCK_LINEAR.fullmatch(key.removesuffix(".weight"))) for key in checkpoint.entries)
    patcher = comfy.sd.load_diffusion_model_state_dict(tensors, metadata=metadata, **host_options)
    if patcher is None:
        raise ValueError(f"ComfyUI does not recognize {files.name}. If it is a new LTX model, update ComfyUI")
    tally = Tally("INT8 linears")
    if left := swap_layers(patcher.model.diffusion_model, precision, tally):
        warn(f"QuickDiT leaves these layers of {files.name} to ComfyUI, as they are not INT8 ConvRot: {some(left)}")
    if precision == "int8" and len(left) < linears:
        tally.watch(patcher)
    if attention == "8bit":
        override_attention(patcher)
    if problem := launch_problem(patcher.load_device):
        warn(f"QuickDiT runs on slow torch operations, not on its kernels: {problem}")
    logger.info("QuickDiT opened %s: precision %s, attention %s", files.name, precision, attention)
    return patcher
