"""From a checkpoint to the parts that the model runs on: the outer layers, then each block."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ...kernels.gemm import Epilogue
from ...kernels.gpu import Tuning
from ...kernels.operations import Operations
from ..families import open_model_file
from ..files.layer_reader import Edit, LayerReader
from ..files.model_files import ModelFiles
from ..formats.precision import Linear, Precision, Weight
from . import memory
from .block import BlockWeights
from .config import Config
from .outer_layers import LAYER_OF_FIELD, OuterLayers


class Reader(Protocol):
    def floats(self, layer: str, dtype: torch.dtype) -> Tensor: ...

    def quantized(self, precision: Precision, *layers: str) -> Weight: ...


def read_part(
    reader: Reader, part: int, config: Config, precision: Precision, dtype: torch.dtype, ops: Operations
) -> OuterLayers | BlockWeights:
    if not part:
        return OuterLayers(**{field: reader.floats(layer, dtype) for field, layer in LAYER_OF_FIELD.items()})
    block = f"transformer_blocks.{part - 1}"

    def linear(epilogue: Epilogue, *names: str) -> Linear:
        layers = [f"{block}.{name}" for name in names]
        if precision.QUANTIZES:
            return reader.quantized(precision, *layers).arrange(ops, epilogue)
        return precision.quantize(torch.cat([reader.floats(layer, dtype) for layer in layers])).arrange(ops, epilogue)

    return BlockWeights(
        hidden=config.hidden,
        qkv=linear(Epilogue.STORE, "attn.to_q", "attn.to_k", "attn.to_v"),
        q_norm=reader.floats(f"{block}.attn.norm_q", dtype),
        k_norm=reader.floats(f"{block}.attn.norm_k", dtype),
        out=linear(Epilogue.ADD_GATED, "attn.to_out.0"),
        gate_up=linear(Epilogue.SWIGLU, "img_mlp.gate_up"),
        down=linear(Epilogue.ADD_GATED, "img_mlp.out"),
    )


class WeightSource:
    """Builds any part again from the pristine file, so no float copy is kept for LoRAs to start from."""

    def __init__(
        self, files: ModelFiles, config: Config, precision: Precision, dtype: torch.dtype, tuning: Tuning
    ) -> None:
        self._tuning = tuning
        self._files, self._config, self._precision, self._dtype = files, config, precision, dtype
        self._stamps = files.stamps()

    def part_of(self, layer: str) -> int:
        return memory.part_of(layer)

    def part_sizes(self) -> list[int]:
        return memory.part_sizes(self._config, self._precision, self._dtype, self._tuning)

    def workspace_bytes(self, edited: bool) -> int:
        """An upper estimate for building a part. An adapter's maths holds several fp32 copies of the largest layer."""
        largest = max(map(math.prod, self._config.fused().layer_shapes().values()))
        return largest * (20 if edited else self._precision.LOADING_BYTES)

    def build(
        self, parts: Sequence[int], edits: Mapping[str, Edit], ops: Operations, device: torch.device
    ) -> Iterator[tuple[int, OuterLayers | BlockWeights]]:
        self._files.require_unchanged(self._stamps)
        with open_model_file(self._files) as checkpoint:
            reader = LayerReader(checkpoint, self._config.sources(), edits, device)
            for part in parts:
                built = read_part(reader, part, self._config, self._precision, self._dtype, ops)
                self._files.require_unchanged(self._stamps)
                yield part, built
                del built
