"""`int8`. Rotated INT8: stock's `int8_tensorwise` with ConvRot."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ...kernels.common.hadamard import GROUP, convrot, transpose_groups
from ...kernels.common.rounding import SMALLEST_PEAK, round_to_int8
from ...kernels.gemm import Epilogue, Vector, in_epilogue_order
from ...kernels.gpu import Tuning
from ...kernels.operations import Operations
from .exact import FloatWeight
from .precision import Linear, QuantizedByRows, Rows, noise_like
from .stored import Options, Part, Parts, StoredFormat, check_rotation, rotation_group, row_scale, scale_of


def from_rotated_codes(codes: Tensor, scale: Tensor, options: Options) -> "Tensor | RotatedInt8":
    """Where the rotation is the kernels' own, the codes are kept as they are."""
    if (group := rotation_group(options)) == GROUP:
        return RotatedInt8(codes.to(torch.int8), scale)
    return convrot(codes * scale[:, None], group)


def _int8_parts(n: int, k: int, options: Options) -> dict[str, Part]:
    if options.get("convrot"):
        check_rotation(k, options)
    return {"weight": Part(("I8",), [(n, k)]), "weight_scale": row_scale(n)}


def _decode_int8(parts: Parts, rows: slice, options: Options) -> "Tensor | RotatedInt8":
    codes, scale = parts["weight"][rows], scale_of(parts, "weight_scale", rows)
    return from_rotated_codes(codes, scale, options) if options.get("convrot") else codes * scale[:, None]


@dataclass(frozen=True)
class Int8Linear(Linear):
    codes: Tensor  # int8 [N, K]
    scale: Tensor  # fp32 [N]
    file_order: bool = False  # or with each group transposed, as the activations' quantizer prefers

    def apply(self, ops: Operations, rows: Rows, out: Tensor, vector: Vector = None) -> None:
        ops.int8_gemm(*ops.rotate_quantize(*rows, self.file_order), self.codes, self.scale, out, self.epilogue, vector)


@dataclass(frozen=True)
class RotatedInt8(QuantizedByRows):
    NAME, TOOLTIP = "int8", "suits every card, and is the closest to the original."
    FALLBACK, HOLDS_OTHER_GRIDS = FloatWeight, True
    STORED, READS = {"int8_tensorwise": StoredFormat(_int8_parts, _decode_int8)}, ("int8_tensorwise",)
    MARKER = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": GROUP}
    KITCHEN_LAYOUT = "TensorWiseINT8Layout", {"per_channel": True, "convrot": True}
    WRITES = {"weight": "I8", "weight_scale": "F32"}
    ROTATION: ClassVar[int] = GROUP

    codes: Tensor  # int8 [N, K]
    scale: Tensor  # fp32 [N]

    @staticmethod
    def is_meant_by(options: Options, type_of: Callable[[str], str | None]) -> bool:
        return bool(options.get("convrot"))

    @classmethod
    def quantize_chunk(cls, chunk: Tensor, dither: torch.Generator | None = None) -> "RotatedInt8":
        rotated = convrot(chunk, cls.ROTATION)
        if dither is None:
            return cls(*round_to_int8(rotated))
        peak = rotated.abs().amax(1, keepdim=True)
        codes = (rotated * (127 / peak.clamp_min(SMALLEST_PEAK)) + noise_like(rotated, dither)).floor().clamp(-127, 127)
        return cls(codes.to(torch.int8), peak[:, 0] / 127)

    def dequantize(self) -> Tensor:
        return convrot(self.codes * self.scale[:, None], self.ROTATION)

    def arrange(self, ops: Operations, epilogue: Epilogue) -> Linear:
        codes, scale = (in_epilogue_order(x, epilogue) for x in self)
        return Int8Linear(epilogue, transpose_groups(codes), scale)

    def multiply(self, ops: Operations, x: Tensor, out: Tensor, bias: Tensor | None) -> None:
        epilogue = Epilogue.STORE if bias is None else Epilogue.BIASED
        Int8Linear(epilogue, self.codes, self.scale, file_order=True).apply(ops, Rows(x), out, bias)

    @staticmethod
    def arranged_bytes(n: int, k: int, tuning: Tuning, dtype: torch.dtype) -> int:
        return n * (k + 4)

    @staticmethod
    def kernels(tuning: Tuning) -> tuple[str, ...]:
        return ("rotate_quantize", "int8_gemm")


@dataclass(frozen=True)
class FinelyRotatedInt8(RotatedInt8):
    """For a layer that ComfyUI runs, and whose width is no multiple of our rotation's, as MiniMax H3's modulation."""

    ROTATION = 64
    MARKER = {**RotatedInt8.MARKER, "convrot_groupsize": ROTATION}
