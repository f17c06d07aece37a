"""From a checkpoint's layers to the weights that the model runs on."""

import torch
from torch import Tensor

from ...kernels.formats.dense import DenseLinear
from ...kernels.formats.int8 import Int8Linear, RotatedInt8
from ...kernels.formats.linear import Linear
from ...kernels.gemm import Epilogue
from ..files.checkpoint import Checkpoint
from .block import BlockWeights
from .config import Config
from .ends import LAYER_OF_FIELD, Ends


def _read_float(checkpoint: Checkpoint, layer: str, device: torch.device, dtype: torch.dtype) -> Tensor:
    weight = checkpoint.read_layer(layer, device)
    return weight.dequantize(dtype) if isinstance(weight, RotatedInt8) else weight.to(dtype)


def _read_int8(checkpoint: Checkpoint, layer: str, device: torch.device) -> RotatedInt8:
    weight = checkpoint.read_layer(layer, device)
    return weight if isinstance(weight, RotatedInt8) else RotatedInt8.quantize(weight)


def read_ends(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Ends:
    return Ends(**{field: _read_float(checkpoint, layer, device, dtype) for field, layer in LAYER_OF_FIELD.items()})


def read_block(
    checkpoint: Checkpoint, config: Config, index: int, precision: str, device: torch.device, dtype: torch.dtype
) -> BlockWeights:
    block = f"transformer_blocks.{index}"

    def linear(names: list[str], epilogue: Epilogue) -> Linear:
        layers = [f"{block}.{name}" for name in names]
        if precision == "exact":
            return DenseLinear(torch.cat([_read_float(checkpoint, name, device, dtype) for name in layers]), epilogue)
        return Int8Linear.arrange(
            RotatedInt8.stack([_read_int8(checkpoint, name, device) for name in layers]), epilogue
        )

    return BlockWeights(
        qkv=linear(["attn.to_q", "attn.to_k", "attn.to_v"], Epilogue.STORE),
        q_norm=_read_float(checkpoint, f"{block}.attn.norm_q", device, dtype),
        k_norm=_read_float(checkpoint, f"{block}.attn.norm_k", device, dtype),
        out=linear(["attn.to_out.0"], Epilogue.ADD_GATED),
        gate_up=linear(config.gate_up_layers, Epilogue.SWIGLU),
        down=linear(["img_mlp.out"], Epilogue.ADD_GATED),
    )
