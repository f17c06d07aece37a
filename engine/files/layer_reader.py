"""Reads layers as the model wants them: in a float type or quantized, with any edits merged in."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..formats.precision import Precision, QuantizedByRows, Weight
from .checkpoint import Checkpoint

Edit = Callable[[Tensor], Tensor]  # changes an fp32 weight, in place if it likes; equal edits must do the same
Sources = Mapping[str, Mapping[str, tuple[int, ...]]]  # each layer's rows come from these stored layers, in order


def seeded(device: torch.device, name: str) -> torch.Generator:
    return torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(zlib.crc32(name.encode()))


def joined_shape(stored: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    return sum(shape[0] for shape in stored.values()), *next(iter(stored.values()))[1:]


def _in_float(chunk: Tensor | Weight) -> Tensor:
    return chunk.dequantize() if isinstance(chunk, Weight) else chunk


class LayerReader:
    def __init__(
        self, checkpoint: Checkpoint, sources: Sources, edits: Mapping[str, Edit], device: torch.device
    ) -> None:
        self._checkpoint, self._sources, self._edits, self._device = checkpoint, sources, edits, device

    def floats(self, layer: str, dtype: torch.dtype) -> Tensor:
        if edit := self._edits.get(layer):
            return edit(self._pristine(layer, torch.float32)).to(dtype)
        return self._pristine(layer, dtype)

    def quantized(self, precision: Precision, *layers: str) -> Weight:
        """Their rows as one weight. Codes that a file has in this precision are kept."""
        is_held = all(self._checkpoint.holds(stored, precision) for layer in layers for stored in self._sources[layer])
        by_rows = issubclass(precision, QuantizedByRows)
        if self._edits.keys().isdisjoint(layers) and (by_rows or is_held):
            return self._unedited(precision, layers)
        if by_rows and len(layers) > 1:
            return precision.stack(self.quantized(precision, layer) for layer in layers)

        weights = [self.floats(layer, torch.float32) for layer in layers]
        weight, dither = weights[0] if len(layers) == 1 else torch.cat(weights), seeded(self._device, layers[0])
        del weights
        if is_held and precision.edited is not Weight.edited:  # the default has no use for the old codes
            return self._unedited(precision, layers).edited(weight, dither)
        is_on_grid = precision.HOLDS_OTHER_GRIDS and any(map(self._checkpoint.options, self._sources[layers[0]]))
        return precision.quantize(weight, dither if is_held or is_on_grid else None)

    def _unedited(self, precision: Precision, layers: Sequence[str]) -> Weight:
        chunks = (p for layer in layers for p in self._chunks(layer, precision))
        return precision.stack(
            chunk if isinstance(chunk, precision) else precision.quantize(_in_float(chunk)) for chunk in chunks
        )

    def _pristine(self, layer: str, dtype: torch.dtype) -> Tensor:
        weight, start = torch.empty(joined_shape(self._sources[layer]), dtype=dtype, device=self._device), 0
        for rows in map(_in_float, self._chunks(layer, None)):
            weight[start : start + len(rows)] = rows
            start += len(rows)
        return weight

    def _chunks(self, layer: str, precision: Precision | None) -> Iterator[Tensor | Weight]:
        for stored, shape in self._sources[layer].items():
            yield from self._checkpoint.rows(stored, shape, self._device, precision)
