"""Reads layers as the model wants them: in a float type or as INT8, with any edits merged in."""

import zlib
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from ..kernels.formats.int8 import RotatedInt8, row_panels
from .files.checkpoint import Checkpoint

Edit = Callable[[Tensor], Tensor]  # changes an fp32 weight, in place if it likes; equal edits must do the same
Sources = Mapping[str, Mapping[str, tuple[int, ...]]]  # each layer's rows come from these stored layers, in order


class LayerReader:
    def __init__(
        self, checkpoint: Checkpoint, sources: Sources, edits: Mapping[str, Edit], device: torch.device
    ) -> None:
        self._checkpoint, self._sources, self._edits, self._device = checkpoint, sources, edits, device

    def floats(self, layer: str, dtype: torch.dtype) -> Tensor:
        if edit := self._edits.get(layer):
            return edit(self._pristine(layer, torch.float32)).to(dtype)
        return self._pristine(layer, dtype)

    def int8(self, layer: str) -> RotatedInt8:
        if layer not in self._edits:
            panels = self._panels(layer)
            return RotatedInt8.stack(p if isinstance(p, RotatedInt8) else RotatedInt8.quantize(p) for p in panels)
        weight, dither = self.floats(layer, torch.float32), None
        if any(map(self._checkpoint.options, self._sources[layer])):
            # These weights sit on a grid already, and rounding to nearest would erase an edit smaller than its step.
            dither = torch.Generator(self._device if self._device.type == "cuda" else "cpu")
            dither.manual_seed(zlib.crc32(layer.encode()))
        slices = row_panels(weight.shape, self._device)
        return RotatedInt8.stack(RotatedInt8.quantize(weight[rows], dither) for rows in slices)

    def _pristine(self, layer: str, dtype: torch.dtype) -> Tensor:
        shapes, start = list(self._sources[layer].values()), 0
        weight = torch.empty(sum(shape[0] for shape in shapes), *shapes[0][1:], dtype=dtype, device=self._device)
        for panel in self._panels(layer):
            rows = panel.dequantize() if isinstance(panel, RotatedInt8) else panel
            weight[start : start + len(rows)] = rows
            start += len(rows)
        return weight

    def _panels(self, layer: str) -> Iterator[Tensor | RotatedInt8]:
        for stored, shape in self._sources[layer].items():
            yield from self._checkpoint.rows(stored, shape, self._device)
