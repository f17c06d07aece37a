"""Reads a safetensors checkpoint a tensor at a time, so the whole float model is never in memory."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...kernels.formats.int8 import RotatedInt8
from ...kernels.hadamard import GROUP

KEY_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
READABLE = "QuickDiT reads bf16, fp16, fp32 and INT8 ConvRot files"


class Checkpoint:
    """The diffusion model's tensors in an open file, under their names without a prefix."""

    def __init__(self, name: str, file: Any) -> None:
        self.name, self._file = name, file
        keys = list(file.keys())
        # Keys outside the prefix belong to the text encoder or VAE of an all-in-one file.
        self._prefix = next((prefix for prefix in KEY_PREFIXES if any(key.startswith(prefix) for key in keys)), "")
        slices = {key.removeprefix(self._prefix): file.get_slice(key) for key in keys if key.startswith(self._prefix)}
        self.shapes: dict[str, tuple[int, ...]] = {key: tuple(part.get_shape()) for key, part in slices.items()}
        self._types: dict[str, str] = {key: part.get_dtype() for key, part in slices.items()}

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.name}: {problem}")

    def check_layer(self, layer: str, shape: tuple[int, ...]) -> None:
        """Refuses, from the header alone, a layer that `read_layer` could not read."""
        key = f"{layer}.weight"
        if key not in self.shapes:
            raise self.error(f"{key} is missing")
        if layer in self._markers:
            self._check_rotated_int8(layer, shape)
        elif self._types[key] not in FLOAT_TYPES or {f"{key}_scale", f"{layer}.scale_weight"} & self.shapes.keys():
            raise self.error(f"{key} is quantized ({self._types[key]}) in a format it does not name. {READABLE}")
        if self.shapes[key] != shape:
            raise self.error(f"{key} has shape {list(self.shapes[key])}, but the other layers imply {list(shape)}")

    def is_quantized(self, layer: str) -> bool:
        return layer in self._markers

    def wants_float_activations(self, layer: str) -> bool:
        return bool(self._markers.get(layer, {}).get("full_precision_matrix_mult"))

    def unread_keys(self, layers: list[str]) -> list[str]:
        read = {f"{layer}.{part}" for layer in layers for part in ("weight", "weight_scale", "comfy_quant")}
        return sorted(self.shapes.keys() - read)

    def read_layer(self, layer: str, device: torch.device) -> Tensor | RotatedInt8:
        weight = self._read(f"{layer}.weight").to(device)
        if layer not in self._markers:
            return self._finite(weight, f"{layer}.weight")
        scale = self._finite(self._read(f"{layer}.weight_scale").to(device, torch.float32), f"{layer}.weight_scale")
        return RotatedInt8(weight, scale.flatten().expand(len(weight)))

    def _read(self, key: str) -> Tensor:
        try:
            return self._file.get_tensor(self._prefix + key)
        except SafetensorError as error:
            raise self.error(f"cannot read {key} ({error})") from None

    def _finite(self, tensor: Tensor, key: str) -> Tensor:
        if not torch.stack(torch.aminmax(tensor)).isfinite().all():
            raise self.error(f"{key} holds NaN or infinity, so the file is damaged")
        return tensor

    @cached_property
    def _markers(self) -> dict[str, dict[str, Any]]:
        """Each quantized layer's format and options. As in ComfyUI, the header overrules a marker tensor."""
        try:
            markers = {
                key.removesuffix(".comfy_quant"): json.loads(self._read(key).numpy().tobytes())
                for key in self.shapes
                if key.endswith(".comfy_quant")
            }
            if listed := (self._file.metadata() or {}).get("_quantization_metadata"):
                markers |= {name.removeprefix(self._prefix): m for name, m in json.loads(listed)["layers"].items()}
            return {layer: (marker.get("params") or {}) | marker for layer, marker in markers.items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self.error(f"its quantization markers are malformed ({error!r})") from None

    def _check_rotated_int8(self, layer: str, shape: tuple[int, ...]) -> None:
        marker, scale = self._markers[layer], f"{layer}.weight_scale"
        if marker.get("format") != "int8_tensorwise":
            raise self.error(f"{layer} is stored as {marker.get('format')!r}. {READABLE}")
        if not marker.get("convrot") or marker.get("convrot_groupsize", GROUP) != GROUP:
            raise self.error(f"{layer} is INT8 without ConvRot in groups of {GROUP}. {READABLE}")
        if self._types[f"{layer}.weight"] != "I8" or len(shape) != 2 or shape[1] % GROUP:
            raise self.error(f"{layer} is marked INT8 ConvRot, but is no INT8 matrix of whole groups of {GROUP}")
        if self.shapes.get(scale) not in ((shape[0], 1), (shape[0],), (1,), ()):
            raise self.error(f"{scale} must have shape [{shape[0]}, 1], but has {self.shapes.get(scale, 'no entry')}")


@contextmanager
def open_checkpoint(path: Path) -> Iterator[Checkpoint]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is a folder, not a checkpoint" if path.is_dir() else f"{path} does not exist")
    try:
        # No memory map: its pages count as our RAM, and Windows reserves the whole file's size for one.
        file = safe_open(path, framework="pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path.name} is not a whole safetensors file ({error})") from None
    with file:
        yield Checkpoint(path.name, file)
