"""Seeded random checkpoints of any size, since speed does not depend on what the weights mean."""

import json
from pathlib import Path
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from safetensors.torch import save_file
from torch import Tensor

from ..engine.qwen_image21.config import HEAD_DIM, Config, is_block_linear

QK_NORM = 2.0  # sharpens attention, and so magnifies any error in q and k
MODULATION_GAIN = 1.5  # gives scales and gates of about 0.3
RESIDUAL_WRITERS = ("img_in", "txt_in.out_layer", "attn.to_out.0", "img_mlp.out")
RESIDUAL_GAIN = 40.0  # with the outliers below, takes the stream's peak to the thousands, as on the real weights
# For each of our precisions, stock's nearest format: comfy-kitchen's layout, a file's marker, and the layout's options.
KITCHEN_FORMATS: dict[str, tuple[str, dict[str, object], dict[str, object]]] = {
    "int8": (
        "TensorWiseINT8Layout",
        {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256},
        {"per_channel": True, "convrot": True},
    ),
    "mxfp8": ("TensorCoreMXFP8Layout", {"format": "mxfp8"}, {}),
    "int4": ("AsymW4A8Int8Layout", {"format": "asym_w4a8_int8"}, {}),
    "int4-a4": ("TensorCoreConvRotW4A4Layout", {"format": "convrot_w4a4"}, {}),
}


def _with_outliers(layer: str, weight: Tensor) -> Tensor:
    if layer.endswith(RESIDUAL_WRITERS):
        weight, period, factor = weight * RESIDUAL_GAIN, len(weight), len(weight) ** 0.5 / 2  # half of the energy
    elif layer.endswith("to_k"):
        period, factor = HEAD_DIM, 8
    elif layer.endswith("to_v"):
        period, factor = HEAD_DIM, 50
    elif layer.endswith(("gate_up", "img_mlp.proj")):
        period, factor = 1024, 10
    else:
        return weight
    return with_outlier_rows(weight, period, factor)


def with_outlier_rows(weight: Tensor, period: int, factor: float) -> Tensor:
    """Makes four output channels of each period larger than the rest, at the same total energy."""
    is_outlier = torch.arange(len(weight), device=weight.device) % (period // 4) == 5
    gain = torch.where(is_outlier, float(factor), 1.0)
    return weight * (gain / gain.square().mean().sqrt())[:, None]


def random_weights(config: Config, outliers: bool, device: torch.device) -> dict[str, Tensor]:
    generator, weights = torch.Generator(device).manual_seed(0), {}
    for layer, shape in config.layer_shapes().items():
        weight = torch.randn(shape, generator=generator, device=device) * shape[-1] ** -0.5
        if layer.endswith(("norm_q", "norm_k")):
            weight.fill_(QK_NORM)
        elif layer == "modulation.1":
            weight *= MODULATION_GAIN
        elif outliers:
            weight = _with_outliers(layer, weight)
        weights[f"{layer}.weight"] = weight.bfloat16()
    return weights


def as_kitchens(weight: Tensor, precision: str) -> Any:
    layout, _, options = KITCHEN_FORMATS[precision]
    return QuantizedTensor.from_float(weight.float(), layout, **options)


def quantized_by_kitchen(weights: dict[str, Tensor], precision: str = "int8") -> dict[str, Tensor]:
    """The same weights as stock's files hold them."""
    marker, quantized = list(json.dumps(KITCHEN_FORMATS[precision][1]).encode()), dict(weights)
    for key, weight in weights.items():
        if (
            key.startswith("transformer_blocks.")
            and key.endswith(".weight")
            and weight.ndim == 2
            and "logits" not in key
        ):
            quantized |= {name: x.contiguous() for name, x in as_kitchens(weight, precision).state_dict(key).items()}
            quantized[key.removesuffix("weight") + "comfy_quant"] = torch.tensor(marker, dtype=torch.uint8)
    return quantized


def random_lora(config: Config, rank: int) -> dict[str, Tensor]:
    """On every linear layer of every block, under the names that diffusers' trainers use."""
    generator, lora = torch.Generator().manual_seed(2), {}
    for layer, shape in config.fused(False).layer_shapes().items():
        if is_block_linear(layer):
            for name, size in (("lora_B", (shape[0], rank)), ("lora_A", (rank, shape[1]))):
                lora[f"transformer.{layer}.{name}.weight"] = (torch.randn(size, generator=generator) / 100).bfloat16()
    return lora


def write(weights: dict[str, Tensor], path: Path) -> Path:
    save_file({key: tensor.cpu().contiguous() for key, tensor in weights.items()}, path)
    return path
