"""`mxfp8`. FP8 under a power of two for each 32 values: stock's `mxfp8`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.fp8.exponents import BLOCK, powers_of, swizzle, swizzled_shape, unswizzle
from ...kernels.fp8.twin import FP8, under_exponents, widen
from ...kernels.gemm import Epilogue, Vector, in_epilogue_order
from ...kernels.gpu import Tuning
from ...kernels.operations import Operations
from .int8 import RotatedInt8
from .precision import Linear, Precision, QuantizedByRows, Rows, noise_like
from .stored import Options, Part, Parts, StoredFormat, round_up, swizzled_part


def _mxfp8_parts(n: int, k: int, options: Options) -> dict[str, Part]:
    n, k = round_up(n, 32), round_up(k, 32)
    return {"weight": Part(("F8_E4M3",), [(n, k)]), "weight_scale": swizzled_part(n, k, 32, ("F8_E8M0", "U8"))}


def _decode_mxfp8(parts: Parts, rows: slice, options: Options) -> Tensor:
    codes = parts["weight"][rows]
    return widen(codes, unswizzle(parts["weight_scale"], rows, codes.shape[1] // 32))


@dataclass(frozen=True)
class BlockScaledLinear(Linear):
    codes: Tensor  # FP8 [N, K]
    swizzled: Tensor  # uint8, flat

    def apply(self, ops: Operations, rows: Rows, out: Tensor, vector: Vector = None) -> None:
        codes = self.codes.new_empty(rows.x.shape)
        swizzled = self.swizzled.new_empty(math.prod(swizzled_shape(*codes.shape)))
        ops.quantize_mxfp8(*rows, codes, swizzled)
        ops.block_scaled_gemm(codes, swizzled, *self, out, self.epilogue, vector)


@dataclass(frozen=True)
class FoldedLinear(Linear):
    codes: Tensor  # FP8 [N, K]
    scale: Tensor  # fp32 [N]

    def apply(self, ops: Operations, rows: Rows, out: Tensor, vector: Vector = None) -> None:
        ops.fp8_gemm(*ops.quantize_fp8(*rows), *self, out, self.epilogue, vector)


@dataclass(frozen=True)
class BlockFp8(QuantizedByRows):
    NAME, TOOLTIP = "mxfp8", "suits RTX 50."
    FALLBACK, DEPENDS_ON_GPU = RotatedInt8, True
    STORED, READS = {"mxfp8": StoredFormat(_mxfp8_parts, _decode_mxfp8)}, ("mxfp8",)
    MARKER, KITCHEN_LAYOUT = {"format": "mxfp8"}, ("TensorCoreMXFP8Layout", {})
    WRITES = {"weight": "F8_E4M3", "weight_scale": "U8"}  # ComfyUI views it as E8M0, which older safetensors lacks

    codes: Tensor  # FP8 as bytes [N, K], since torch moves few things in FP8 itself
    exponents: Tensor  # uint8 [N, K / 32], not swizzled

    @classmethod
    def runs_as(cls, tuning: Tuning, is_files_own: bool, gpu: str) -> tuple[Precision, str | None]:
        notice = f"QuickDiT runs mxfp8 as int8, which is faster on {gpu}."
        return (cls, None) if tuning.fast_fp8 else (RotatedInt8, notice)

    @classmethod
    def read(cls, parts: Parts, rows: slice, options: Options) -> "BlockFp8":
        codes = parts["weight"][rows].view(torch.uint8)
        return cls(codes, unswizzle(parts["weight_scale"], rows, codes.shape[1] // BLOCK))

    def written(self, layer: str) -> Iterable[Tensor]:
        return self.codes, swizzle(self.exponents)

    @classmethod
    def quantize_chunk(cls, chunk: Tensor, dither: torch.Generator | None = None) -> "BlockFp8":
        values, exponents = under_exponents(chunk.unflatten(1, (-1, BLOCK)))
        if dither is not None:
            binades = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
            steps = binades.clamp_min(2**-6) / 8
            values = (values / steps + noise_like(values, dither)).floor().mul(steps).clamp(-448, 448)
        return cls(values.flatten(1).to(FP8).view(torch.uint8), exponents)

    def magnitudes(self) -> list[Tensor]:
        peaks = (self.codes & 0x7F).unflatten(1, (-1, BLOCK)).amax(2)  # without its sign, NaN is the largest byte
        return [peaks.view(FP8).float() * powers_of(self.exponents)]

    def dequantize(self) -> Tensor:
        return widen(self.codes.view(FP8), self.exponents)

    def arrange(self, ops: Operations, epilogue: Epilogue) -> Linear:
        codes, exponents = (in_epilogue_order(x, epilogue) for x in self)
        if ops.tuning.block_scaled:
            return BlockScaledLinear(epilogue, codes.view(FP8), swizzle(exponents))
        return FoldedLinear(epilogue, *ops.fold_exponents(codes.view(FP8), exponents))

    @staticmethod
    def arranged_bytes(n: int, k: int, tuning: Tuning, dtype: torch.dtype) -> int:
        return n * (k + (k // BLOCK if tuning.block_scaled else 4))

    @staticmethod
    def kernels(tuning: Tuning) -> tuple[str, ...]:
        return ("quantize_mxfp8", "block_scaled_gemm") if tuning.block_scaled else ("quantize_fp8", "fp8_gemm")
