"""Rotated INT8: stock's `int8_tensorwise` with ConvRot, and its kernel layout."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..gemm import SWIGLU_RUN, Epilogue
from ..hadamard import convrot, transpose_groups
from ..operations import Operations
from ..rounding import round_to_int8

PANEL = 2048  # rows widened to fp32 at a time


class RotatedInt8(NamedTuple):
    """A weight as files hold it."""

    codes: Tensor  # int8 [N, K]
    scale: Tensor  # fp32 [N]

    @staticmethod
    def quantize(weight: Tensor) -> "RotatedInt8":
        return RotatedInt8.stack([RotatedInt8(*round_to_int8(convrot(rows.float()))) for rows in weight.split(PANEL)])

    @staticmethod
    def stack(parts: list["RotatedInt8"]) -> "RotatedInt8":
        return RotatedInt8(torch.cat([part.codes for part in parts]), torch.cat([part.scale for part in parts]))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        panels = zip(self.codes.split(PANEL), self.scale.split(PANEL), strict=True)
        return torch.cat([convrot(codes * scale[:, None]).to(dtype) for codes, scale in panels])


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
