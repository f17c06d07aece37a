"""GGUF files from the `gguf` package's writer, with the weights that its reader and decoder find in them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from quickdit.engine.families import QWEN_IMAGE_21
from quickdit.engine.qwen_image21.benchmark.random_model import QK_NORM
from quickdit.engine.qwen_image21.config import Config

Type = gguf.GGMLQuantizationType
MIDDLE_CODE = {"Q4_K": 7.5, "Q5_K": 15.5}
RANDOM_TYPES = (*MIDDLE_CODE, "Q6_K", "NVFP4")  # the package decodes these, but cannot write them


def random_blocks(kind: str, shape: tuple[int, ...], spread: float, rng: np.random.Generator) -> np.ndarray:
    """The bytes of random weights around zero."""
    byte_shape = gguf.quant_shape_to_byte_shape(shape, Type[kind])
    size = int(np.prod(byte_shape))
    data = rng.integers(2**64, size=size // 8 + 1, dtype=np.uint64).view(np.uint8)[:size]
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[Type[kind]][1])
    if kind == "NVFP4":  # codes of up to 6, by E4M3 scales whose bias is 7
        blocks[:, :4] = blocks[:, :4] % 8 + 8 * max(round(np.log2(spread / 4)) + 7, 0)
        return data.reshape(byte_shape)
    if kind in MIDDLE_CODE:  # scale * code - minimum, with each group's 6-bit minimum equal to its 6-bit scale
        blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], blocks[:, 12:16] % 16 * 17
        scales, unit = blocks[:, :4].view(np.float16), np.array([1, MIDDLE_CODE[kind]])
    else:
        scales, unit = blocks[:, -2:].view(np.float16), np.ones(1)
    scales[:64] = unit
    scales[:] = unit * spread / gguf.dequantize(blocks[:64], Type[kind]).std()
    return data.reshape(byte_shape)


def write_stored(
    path: Path, tensors: Mapping[str, tuple[str, np.ndarray]], metadata: Any = None, **options: Any
) -> Path:
    """`tensors` has each one's type and bytes. The file names no architecture, unless `metadata` does."""
    writer = gguf.GGUFWriter(path, "", **options)
    writer.kv_data[0].clear()
    for key, value in (metadata or {}).items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, (kind, data) in tensors.items():
        writer.add_tensor(key, data, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_in_cpp(shape: tuple[int, ...]) -> tuple[int, ...]:
    """As stable-diffusion.cpp writes it: at most four dimensions, and no leading 1."""
    shape = (shape[0] * shape[1], *shape[2:]) if len(shape) == 5 else shape
    return as_in_cpp(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape


def write_gguf(
    path: Path,
    weights: Mapping[str, Tensor],
    kind: str | Callable[[str, Tensor], str] = "Q8_0",
    metadata: Any = None,
    stored_shape: Callable[[tuple[int, ...]], tuple[int, ...]] = tuple,
) -> dict[str, Tensor]:
    """Returns the fp32 weights that the file holds. K-quants hold random ones of the same spread.

    One type is for the matrices that fit its blocks. The rest is F32, as converters leave it.
    """
    rng, tensors = np.random.default_rng(0), {}
    for key, weight in weights.items():
        values = weight.float().numpy().reshape(stored_shape(tuple(weight.shape)))
        chosen = kind(key, weight) if callable(kind) else kind if weight.ndim == 2 else "F32"
        if values.ndim and values.shape[-1] % gguf.GGML_QUANT_SIZES[Type[chosen]][0]:
            chosen = "F32"
        is_random = chosen in RANDOM_TYPES
        data = (
            random_blocks(chosen, values.shape, values.std(), rng) if is_random else gguf.quantize(values, Type[chosen])
        )
        tensors[key] = chosen, data
    decoded = decoded_by_the_package(write_stored(path, tensors, metadata))
    return {key: decoded[key].view(weight.shape) for key, weight in weights.items()}


def decoded_by_the_package(path: Path) -> dict[str, Tensor]:
    return {x.name: torch.tensor(gguf.dequantize(x.data, x.tensor_type)) for x in gguf.GGUFReader(path).tensors}


def write_random_qwen(path: Path, config: Config, kind: str = "Q4_K") -> Path:
    """At any size, with one layer in memory at a time. The blocks' linears have that type."""
    writer, rng, shapes = gguf.GGUFWriter(path, "qwen_image"), np.random.default_rng(0), config.layer_shapes()
    types = {
        x: kind if QWEN_IMAGE_21.is_ours(x) else "BF16" if len(shape) == 2 else "F32" for x, shape in shapes.items()
    }
    for layer, shape in shapes.items():
        byte_shape = gguf.quant_shape_to_byte_shape(shape, stored_as := Type[types[layer]])
        writer.add_tensor_info(f"{layer}.weight", byte_shape, np.dtype(np.uint8), int(np.prod(byte_shape)), stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for layer, shape in shapes.items():
        if types[layer] == kind:
            data = random_blocks(kind, shape, shape[-1] ** -0.5, rng)
        elif layer.endswith(("norm_q", "norm_k")):
            data = np.full(shape, QK_NORM, np.float32)
        else:
            data = gguf.quantize(rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5, Type[types[layer]])
        writer.write_tensor_data(data)
    writer.close()
    return path
