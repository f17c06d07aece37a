"""Seeded random checkpoints of any size, since speed does not depend on what the weights mean."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from quickdit.engine.families import QWEN_IMAGE_21
from quickdit.engine.formats import PRECISIONS
from quickdit.engine.qwen_image21.benchmark import random_model
from quickdit.engine.qwen_image21.benchmark.stock import as_kitchens
from quickdit.engine.qwen_image21.config import HEAD_DIM, Config

RESIDUAL_WRITERS = ("img_in", "txt_in.out_layer", "attn.to_out.0", "img_mlp.out")
RESIDUAL_GAIN = 40.0  # with the outliers below, takes the stream's peak to the thousands, as on the real weights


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
    return {
        f"{layer}.weight": (_with_outliers(layer, weight) if outliers else weight).bfloat16()
        for layer, weight in random_model.random_layers(config, device)
    }


def quantized_by_kitchen(weights: dict[str, Tensor], precision: str = "int8") -> dict[str, Tensor]:
    """The same weights as stock's files hold them."""
    marker, quantized = list(json.dumps(PRECISIONS[precision].MARKER).encode()), dict(weights)
    for key, weight in weights.items():
        if (
            key.startswith("transformer_blocks.")
            and key.endswith(".weight")
            and weight.ndim == 2
            and "logits" not in key
        ):
            quantized |= {
                name: x.contiguous()
                for name, x in as_kitchens(weight.float(), PRECISIONS[precision]).state_dict(key).items()
            }
            quantized[key.removesuffix("weight") + "comfy_quant"] = torch.tensor(marker, dtype=torch.uint8)
    return quantized


def random_lora(config: Config, rank: int) -> dict[str, Tensor]:
    """On every linear layer of every block, under the names that diffusers' trainers use."""
    generator, lora = torch.Generator().manual_seed(2), {}
    for layer, shape in config.fused(False).layer_shapes().items():
        if QWEN_IMAGE_21.is_ours(layer):
            for name, size in (("lora_B", (shape[0], rank)), ("lora_A", (rank, shape[1]))):
                lora[f"transformer.{layer}.{name}.weight"] = (torch.randn(size, generator=generator) / 100).bfloat16()
    return lora


def write(weights: dict[str, Tensor], path: Path) -> Path:
    save_file({key: tensor.cpu().contiguous() for key, tensor in weights.items()}, path)
    return path


def with_sink(q: Tensor, k: Tensor, v: Tensor, lead: float) -> tuple[Tensor, Tensor, Tensor]:
    """Copies of [B, H, S, D], in which the first key scores `lead` above the others, and its value is zero."""
    q, k, v = q.clone(), k.clone(), v.clone()
    q[..., :16], k[..., :16], k[:, :, 0], v[:, :, 0] = 2, 0, 0, 0
    k[:, :, 0, :16] = lead * q.shape[3] ** 0.5 / 32
    return q, k, v
