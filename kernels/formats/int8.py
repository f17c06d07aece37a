"""Rotated INT8: stock's `int8_tensorwise` with ConvRot, and its kernel layout."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..gemm import SWIGLU_RUN, Epilogue
from ..hadamard import convrot, transpose_groups
from ..operations import Operations
from ..rounding import SMALLEST_PEAK, round_to_int8


def row_panels(shape: Sequence[int], device: torch.device) -> list[slice]:
    """The rows to widen to fp32 at a time: what fits a CPU's cache, or keeps a GPU busy."""
    rows = max(1, (1 << 19 if device.type == "cpu" else 1 << 23) // math.prod(shape[1:]))
    return [slice(start, min(start + rows, shape[0])) for start in range(0, shape[0], rows)]


class RotatedInt8(NamedTuple):
    """A weight as files hold it."""

    codes: Tensor  # int8 [N, K]
    scale: Tensor  # fp32 [N]

    @staticmethod
    def quantize(weight: Tensor, dither: torch.Generator | None = None) -> "RotatedInt8":
        """To the nearest code or, with `dither`, up or down at random so that each is right on average."""
        rotated = convrot(weight.float())
        if dither is None:
            return RotatedInt8(*round_to_int8(rotated))
        peak = rotated.abs().amax(1, keepdim=True)
        noise = torch.rand(rotated.shape, generator=dither, device=dither.device).to(rotated.device)
        codes = (rotated * (127 / peak.clamp_min(SMALLEST_PEAK)) + noise).floor().clamp(-127, 127)
        return RotatedInt8(codes.to(torch.int8), peak[:, 0] / 127)

    @staticmethod
    def stack(panels: Iterable["RotatedInt8"]) -> "RotatedInt8":
        return RotatedInt8(*map(torch.cat, zip(*panels, strict=True)))

    def dequantize(self) -> Tensor:
        return convrot(self.codes * self.scale[:, None])


@dataclass(frozen=True)
class Int8Linear:
    """A weight as the kernels read it: the same numbers, reordered."""

    codes: Tensor  # int8 [N, K]
    scale: Tensor  # fp32 [N]
    epilogue: Epilogue

    @staticmethod
    def arrange(weight: RotatedInt8, epilogue: Epilogue) -> "Int8Linear":
        codes, scale = weight
        if epilogue is Epilogue.SWIGLU:
            codes, scale = (x.unflatten(0, (2, -1, SWIGLU_RUN)).transpose(0, 1).flatten(0, 2) for x in weight)
        return Int8Linear(transpose_groups(codes), scale, epilogue)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scale.nbytes

    def to(self, device: torch.device) -> "Int8Linear":
        return replace(self, codes=self.codes.to(device), scale=self.scale.to(device))

    def apply(
        self,
        ops: Operations,
        x: Tensor,
        out: Tensor,
        *,
        modulation: Tensor | None = None,
        eps: float = 0.0,
        gate: Tensor | None = None,
    ) -> None:
        ops.int8_gemm(*ops.rotate_quantize(x, modulation, eps), self.codes, self.scale, out, self.epilogue, gate)
