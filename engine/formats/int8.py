"""Rotated INT8: stock's `int8_tensorwise` with ConvRot."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.common.hadamard import convrot, transpose_groups
from ...kernels.common.rounding import SMALLEST_PEAK, round_to_int8
from ...kernels.gemm import Epilogue, in_epilogue_order
from ...kernels.gpu import Tuning
from ...kernels.operations import Operations
from .linear import Linear, Rows
from .precision import QuantizedByRows, noise_like


@dataclass(frozen=True)
class Int8Linear(Linear):
    codes: Tensor  # int8 [N, K]
    scale: Tensor  # fp32 [N]
    file_order: bool = False  # or with each group transposed, as the activations' quantizer prefers

    def apply(self, ops: Operations, rows: Rows, out: Tensor, vector: Tensor | None = None) -> None:
        ops.int8_gemm(*ops.rotate_quantize(*rows, self.file_order), *self, out, self.epilogue, vector)


@dataclass(frozen=True)
class RotatedInt8(QuantizedByRows):
    NEEDS_TRITON = False

    codes: Tensor  # int8 [N, K]
    scale: Tensor  # fp32 [N]

    @classmethod
    def quantize_chunk(cls, chunk: Tensor, dither: torch.Generator | None = None) -> "RotatedInt8":
        rotated = convrot(chunk)
        if dither is None:
            return cls(*round_to_int8(rotated))
        peak = rotated.abs().amax(1, keepdim=True)
        codes = (rotated * (127 / peak.clamp_min(SMALLEST_PEAK)) + noise_like(rotated, dither)).floor().clamp(-127, 127)
        return cls(codes.to(torch.int8), peak[:, 0] / 127)

    def dequantize(self) -> Tensor:
        return convrot(self.codes * self.scale[:, None])

    def arrange(self, ops: Operations, epilogue: Epilogue) -> Linear:
        codes, scale = (in_epilogue_order(x, epilogue) for x in self)
        return Int8Linear(epilogue, transpose_groups(codes), scale)

    def multiply(self, ops: Operations, x: Tensor, out: Tensor, bias: Tensor | None) -> None:
        epilogue = Epilogue.STORE if bias is None else Epilogue.BIASED
        Int8Linear(epilogue, self.codes, self.scale, file_order=True).apply(ops, Rows(x), out, bias)

    @staticmethod
    def arranged_bytes(n: int, k: int, tuning: Tuning) -> int:
        return n * (k + 4)

    @staticmethod
    def kernels(tuning: Tuning) -> tuple[str, ...]:
        return ("rotate_quantize", "int8_gemm")
