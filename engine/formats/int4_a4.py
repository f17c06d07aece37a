"""`int4-a4`. Rotated INT4 under one scale a row, for INT4 activations, with a low-rank branch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.common.four_bit import split
from ...kernels.common.hadamard import convrot
from ...kernels.common.nibbles import pack, unpack_signed
from ...kernels.gemm import Epilogue, Vector
from ...kernels.gpu import Tuning
from ...kernels.operations import Operations
from ...kernels.quantize import STEP_OVER_RMS
from .int4 import CodebookInt4
from .int8 import Int8Linear, RotatedInt8, from_rotated_codes
from .low_rank import LowRankWeight, low_rank_bytes, rms
from .precision import Linear, Precision, Rows, noise_like
from .stored import PACKED, Options, Part, Parts, StoredFormat, check_rotation, row_scale, scale_of

WIDER_STEPS = (1.2, 1.5, 2.0)  # that are tried too, for a row of which some groups are larger than the others


def _w4a4_parts(n: int, k: int, options: Options) -> dict[str, Part]:
    check_rotation(k, options)
    return {"weight": Part(PACKED, [(n, k // 2)]), "weight_scale": row_scale(n)}


def _decode_w4a4(parts: Parts, rows: slice, options: Options) -> Tensor | RotatedInt8:
    return from_rotated_codes(unpack_signed(parts["weight"][rows]), scale_of(parts, "weight_scale", rows), options)


def _nearest(values: Tensor) -> Tensor:
    return values.round().clamp_(-8, 7)


@dataclass(frozen=True)
class LowRankLinear(Linear):
    weight: "LowRankInt4"

    def apply(self, ops: Operations, rows: Rows, out: Tensor, vector: Vector = None) -> None:
        weight = self.weight
        if ops.tuning.int4:
            quantized = ops.quantize_int4(*rows, weight.branch if weight.has_branch else None)
            ops.int4_gemm(quantized, weight.codes, weight.scale, out, self.epilogue, vector)
        else:
            codes = ops.expand_low_rank(weight.codes, weight.finer_scales, weight.branch)
            as_int8 = Int8Linear(self.epilogue, codes, weight.scale / weight.finer_scales, file_order=True)
            as_int8.apply(ops, rows, out, vector)


@dataclass(frozen=True)
class LowRankInt4(LowRankWeight):
    """Its finer scales, fp32 [N], take a row with its branch to INT8, for the GPUs that only emulate INT4."""

    NAME, TOOLTIP = "int4-a4", "computes in 4 bits on RTX 30 and 40."
    FALLBACK, EXPANDS = CodebookInt4, True
    STORED, READS = {"convrot_w4a4": StoredFormat(_w4a4_parts, _decode_w4a4, bits=4)}, ("convrot_w4a4",)
    MARKER, KITCHEN_LAYOUT = {"format": "convrot_w4a4"}, ("TensorCoreConvRotW4A4Layout", {})

    @staticmethod
    def is_fastest_on(tuning: Tuning) -> bool:
        return tuning.int4

    @classmethod
    def runs_as(cls, tuning: Tuning, is_files_own: bool, gpu: str) -> tuple[Precision, str | None]:
        if tuning.int4:
            return cls, None
        notice = f"QuickDiT keeps the 4-bit weights of int4-a4, but computes in 8 bits, which is faster on {gpu}."
        return CodebookInt4 if is_files_own else cls, notice  # the same codes, without an empty branch

    @staticmethod
    def is_meant_by(options: Options, type_of: Callable[[str], str | None]) -> bool:
        return options.get("linear_dtype") != "int8"

    @classmethod
    def read(cls, parts: Parts, rows: slice, options: Options) -> "LowRankInt4":
        scale = scale_of(parts, "weight_scale", rows)
        return cls.without_branch(parts["weight"][rows].view(torch.uint8), scale, torch.ones_like(scale))

    @staticmethod
    def as_coded(rows: Tensor) -> Tensor:
        return convrot(rows)

    @staticmethod
    def row_scales(residual: Tensor, least: Tensor) -> Tensor:
        steps = (rms(residual) * STEP_OVER_RMS * residual.new_tensor([1, *WIDER_STEPS])).maximum(least)
        errors = [rms(_nearest(residual / step).mul_(step).sub_(residual)) for step in steps.split(1, 1)]
        return steps.gather(1, torch.cat(errors, 1).argmin(1, keepdim=True))

    @staticmethod
    def encode(residual: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        codes = _nearest(residual)
        return pack(codes), 127 / (codes + branch).abs().amax(1).clamp_min(1)

    def values(self, rows: slice) -> Tensor:
        return unpack_signed(split(self.codes)[1][rows]).float()

    def dithered(self, rows: slice, residual: Tensor, dither: torch.Generator) -> Tensor:
        return pack((residual + noise_like(residual, dither)).floor().clamp(-8, 7))

    def arrange(self, ops: Operations, epilogue: Epilogue) -> Linear:
        return LowRankLinear(epilogue, self.in_order_of(epilogue))

    @staticmethod
    def arranged_bytes(n: int, k: int, tuning: Tuning, dtype: torch.dtype) -> int:
        return low_rank_bytes(n, k) + 4 * n

    @staticmethod
    def kernels(tuning: Tuning) -> tuple[str, ...]:
        return ("quantize_int4", "int4_gemm") if tuning.int4 else ("expand_low_rank", "rotate_quantize", "int8_gemm")
