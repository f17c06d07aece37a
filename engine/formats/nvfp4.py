"""`nvfp4`. E2M1 under an e4m3 scale for each 16, for activations too: stock's `nvfp4`, with a low-rank branch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.common import e2m1
from ...kernels.common.four_bit import Branch, split
from ...kernels.common.rounding import SMALLEST_PEAK
from ...kernels.fp8.exponents import swizzle, unswizzle
from ...kernels.gemm import Epilogue, Vector
from ...kernels.gpu import Tuning
from ...kernels.operations import Operations
from ...kernels.quantize import ROW_PEAK
from ..log import logger
from .int8 import RotatedInt8
from .low_rank import LowRankWeight, low_rank_bytes, rms
from .precision import Linear, Precision, Rows, noise_like, row_chunks
from .stored import FLOATS, PACKED, SCALAR, Options, Part, Parts, StoredFormat, round_up, scale_of, swizzled_part

SCALES_TRIED = (0, -2, -1, 1, 2, 3, 4, 5)  # e4m3 numbers up from the one that brings a block's peak to the level 6
RMS_STEPS = 3  # a typical block's scale is then near 1, the middle of e4m3's range


def _nvfp4_parts(n: int, k: int, options: Options) -> dict[str, Part]:
    padded_n, padded_k = round_up(n, 16), round_up(k, 16)
    return {
        "weight": Part(PACKED, [(padded_n, padded_k // 2)]),
        "weight_scale": swizzled_part(padded_n, padded_k, 16, ("F8_E4M3", "U8")),
        "weight_scale_2": Part(FLOATS, SCALAR),
        "pre_quant_scale": Part(FLOATS, [(k,), (1, k)], required=False),
    }


def _block_scales(parts: Parts, rows: slice) -> Tensor:
    return unswizzle(parts["weight_scale"], rows, 2 * parts["weight"].shape[1] // e2m1.BLOCK)


def _decode_nvfp4(parts: Parts, rows: slice, options: Options) -> Tensor:
    values = e2m1.decode(parts["weight"][rows], _block_scales(parts, rows)) * parts["weight_scale_2"].float().flatten()
    if (input_scale := parts.get("pre_quant_scale")) is not None:  # ComfyUI multiplies the layer's input by it
        values = values[:, : input_scale.numel()] * input_scale.float()
    return values


def _encoded(values: Tensor) -> tuple[Tensor, Tensor]:
    blocks = values.unflatten(1, (-1, e2m1.BLOCK))
    nearest = e2m1.scale_bytes(blocks.abs().amax(2, keepdim=True) / 6).int()
    scales = e2m1.best_scales(blocks, ((nearest + x).clamp(1, e2m1.LARGEST_SCALE_BYTE).byte() for x in SCALES_TRIED))
    return e2m1.encode(blocks, scales), scales[..., 0]


@dataclass(frozen=True)
class Nvfp4Linear(Linear):
    codes: Tensor
    scale: Tensor
    swizzled: Tensor  # uint8, flat
    down: Tensor
    down_scale: Tensor
    has_branch: bool

    def apply(self, ops: Operations, rows: Rows, out: Tensor, vector: Vector = None) -> None:
        quantized = ops.quantize_nvfp4(*rows, Branch(self.down, self.down_scale) if self.has_branch else None)
        ops.nvfp4_gemm(quantized, self.codes, self.scale, self.swizzled, out, self.epilogue, vector)


@dataclass(frozen=True)
class Nvfp4(LowRankWeight):
    """Its finer scales are the blocks': e4m3 as bytes [N, K / 16], not swizzled."""

    NAME, TOOLTIP = "nvfp4", "computes in 4 bits on RTX 50."
    FALLBACK = RotatedInt8
    STORED, READS = {"nvfp4": StoredFormat(_nvfp4_parts, _decode_nvfp4, bits=4, told_by="weight_scale_2")}, ("nvfp4",)
    MARKER, KITCHEN_LAYOUT = {"format": "nvfp4"}, ("TensorCoreNVFP4Layout", {})
    WRITES = {"weight": "U8", "weight_scale": "F8_E4M3", "weight_scale_2": "F32"}

    @staticmethod
    def is_fastest_on(tuning: Tuning) -> bool:
        return tuning.nvfp4

    @classmethod
    def runs_as(cls, tuning: Tuning, is_files_own: bool, gpu: str) -> tuple[Precision, str | None]:
        notice = (
            f"QuickDiT runs nvfp4 as int8, which takes twice the memory, because its kernel does not run on {gpu}. "
            "To keep the weights in 4 bits, choose int4, or fastest on an RTX card."
        )
        return (cls, None) if tuning.nvfp4 else (RotatedInt8, notice)

    @staticmethod
    def is_meant_by(options: Options, type_of: Callable[[str], str | None]) -> bool:
        return not type_of("pre_quant_scale")

    @classmethod
    def read(cls, parts: Parts, rows: slice, options: Options) -> "Nvfp4":
        packed = parts["weight"][rows].view(torch.uint8)
        return cls.without_branch(packed, scale_of(parts, "weight_scale_2", rows), _block_scales(parts, rows))

    @classmethod
    def for_files(cls) -> Precision:
        return _Nvfp4ForFiles

    @staticmethod
    def as_coded(rows: Tensor) -> Tensor:
        return rows  # blocks of 16 already keep an outlier apart, and a rotation only adds error

    @staticmethod
    def row_scales(residual: Tensor, least: Tensor) -> Tensor:
        return (rms(residual) / RMS_STEPS).maximum(least)

    @staticmethod
    def encode(residual: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        return _encoded(residual)

    def values(self, rows: slice) -> Tensor:
        return e2m1.decode(split(self.codes)[1][rows], self.finer_scales[rows])

    def dithered(self, rows: slice, residual: Tensor, dither: torch.Generator) -> Tensor:
        blocks = residual.unflatten(1, (-1, e2m1.BLOCK))
        sizes = (blocks.abs() / e2m1.scales_of(self.finer_scales[rows, :, None]).clamp_min(SMALLEST_PEAK)).clamp_max(6)
        steps = e2m1.steps_at(sizes)
        return e2m1.pack_levels(((sizes / steps + noise_like(sizes, dither)).floor() * steps).clamp_max(6), blocks)

    def magnitudes(self) -> list[Tensor]:
        return [e2m1.scales_of(self.finer_scales), self.scale]

    def arrange(self, ops: Operations, epilogue: Epilogue) -> Linear:
        ordered = self.in_order_of(epilogue)
        return Nvfp4Linear(
            epilogue, ordered.codes, ordered.scale, swizzle(ordered.finer_scales), *self.branch, self.has_branch
        )

    @staticmethod
    def arranged_bytes(n: int, k: int, tuning: Tuning, dtype: torch.dtype) -> int:
        return low_rank_bytes(n, k) + n * k // e2m1.BLOCK

    @staticmethod
    def kernels(tuning: Tuning) -> tuple[str, ...]:
        return ("quantize_nvfp4", "nvfp4_gemm")


class _Nvfp4ForFiles(Nvfp4):
    """As stock reads it: with no branch, and one scale for the whole weight."""

    @classmethod
    def quantize(cls, weight: Tensor, dither: torch.Generator | None = None) -> "_Nvfp4ForFiles":
        scale = (torch.linalg.vector_norm(weight, torch.inf).float() / ROW_PEAK).clamp_min(SMALLEST_PEAK)
        chunks = (_encoded(weight[rows].float() / scale) for rows in row_chunks(weight.shape, weight.device))
        packed, block_scales = map(torch.cat, zip(*chunks, strict=True))
        return cls.without_branch(packed, scale.expand(len(weight)), block_scales)

    def written(self, layer: str) -> Iterable[Tensor]:
        if len(self.scale.unique()) == 1:
            return split(self.codes)[1], swizzle(self.finer_scales), self.scale[0]
        logger.warning("QuickDiT quantizes %s again, since its halves have different scales.", layer)
        return self.quantize(self.dequantize()).written(layer)
