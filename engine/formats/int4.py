"""Rotated 4-bit codes that a codebook and a step for each 16 take to INT8: stock's `asym_w4a8_int8`."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...kernels.common.hadamard import convrot
from ...kernels.common.nibbles import CODEBOOK_GROUP, CODEBOOK_ROWS, pack
from ...kernels.common.rounding import SMALLEST_PEAK
from ...kernels.expand.twin import expand_int4
from ...kernels.fp8.twin import FP8
from ...kernels.gemm import Epilogue, in_epilogue_order
from ...kernels.gpu import Tuning
from ...kernels.operations import Operations
from .int8 import Int8Linear, RotatedInt8
from .linear import Linear, Rows
from .precision import QuantizedByRows, is_near, noise_like, row_chunks

# Fitted by Lloyd's method to Gaussian groups, as the rotation makes them, under the search below.
_LEVELS = (0.0501, 0.1524, 0.26, 0.374, 0.499, 0.6382, 0.8114, 1.0)
CODEBOOK = (*(-level for level in reversed(_LEVELS)), *_LEVELS)
STEPS_TRIED = (-1, 1, 2)  # FP8 numbers up from a group's peak, besides the nearest


@dataclass(frozen=True)
class Int4Linear(Linear):
    packed: Tensor
    steps: Tensor
    codebooks: Tensor  # fp32 [N / 64, 16]
    scale: Tensor

    def apply(self, ops: Operations, rows: Rows, out: Tensor, vector: Tensor | None = None) -> None:
        codes = ops.expand_int4(self.packed, self.steps, self.codebooks)
        Int8Linear(self.epilogue, codes, self.scale, file_order=True).apply(ops, rows, out, vector)


def _nearest_codes(groups: Tensor, steps: Tensor, codebook: Tensor) -> Tensor:
    return torch.bucketize(groups / steps, (codebook[1:] + codebook[:-1]) / 2, out_int32=True)


def _best_steps(groups: Tensor, nearest: Tensor, codebook: Tensor) -> Tensor:
    def error(steps: Tensor) -> Tensor:
        step = steps.view(FP8).float()
        decoded = (codebook[_nearest_codes(groups, step, codebook)] * step).clamp(-127, 127).round()
        return (decoded - groups).square().sum(2, keepdim=True)

    best, least = nearest, error(nearest)
    for offset in STEPS_TRIED:
        steps = (nearest.int() + offset).to(torch.uint8)
        best, least = steps.where((other := error(steps)) < least, best), torch.minimum(other, least)
    return best


def _dithered(grid: Tensor, steps: Tensor, codebooks: Tensor, dither: torch.Generator) -> Tensor:
    """Values [N, K] on INT8's scale -> packed codes."""
    (levels, codes), step = codebooks.sort(dim=1), steps.view(FP8).float().repeat_interleave(CODEBOOK_GROUP, 1)

    def bracket(below: Tensor) -> list[Tensor]:
        return [(levels.gather(1, at) * step).clamp(-127, 127).round() for at in (below, below + 1)]

    low, high = bracket(below := torch.searchsorted(levels[:, 1:-1].contiguous(), grid / step))
    # A level is rounded as it is decoded, and may so pass the value.
    low, high = bracket(below := (below + (grid > high).long() - (grid < low).long()).clamp(0, 14))
    return pack(codes.gather(1, below + (noise_like(grid, dither) < (grid - low) / (high - low))))


@dataclass(frozen=True)
class CodebookInt4(QuantizedByRows):
    packed: Tensor  # uint8 [N, K / 2]
    steps: Tensor  # FP8 as bytes [N, K / 16]
    codebooks: Tensor  # fp32 [N, 16]: a layer has one, but the layers that share a product may differ
    scale: Tensor  # fp32 [N]

    @classmethod
    def quantize_chunk(cls, chunk: Tensor, dither: torch.Generator | None = None) -> "CodebookInt4":
        rotated, codebook = convrot(chunk), chunk.new_tensor(CODEBOOK)
        peak = rotated.abs().amax(1, keepdim=True)
        groups = (rotated * (127 / peak.clamp_min(SMALLEST_PEAK))).unflatten(1, (-1, CODEBOOK_GROUP))
        steps = groups.abs().amax(2, keepdim=True).clamp_min(1).to(FP8).view(torch.uint8)
        codebooks, scale = codebook.expand(len(chunk), -1), peak[:, 0] / 127
        if dither is not None:
            return cls(_dithered(groups.flatten(1), steps[..., 0], codebooks, dither), steps[..., 0], codebooks, scale)
        steps = _best_steps(groups, steps, codebook)
        codes = _nearest_codes(groups, steps.view(FP8).float(), codebook)
        return cls(pack(codes.flatten(1)), steps[..., 0], codebooks, scale)

    def edited(self, weight: Tensor, dither: torch.Generator) -> "CodebookInt4":
        packed = []
        for rows in row_chunks(weight.shape, weight.device):
            codes, steps, codebooks, scale = (x[rows] for x in self)
            rotated = convrot(weight[rows].float())
            if not is_near(rotated, expand_int4(codes, steps, codebooks) * scale[:, None]):
                return self.quantize(weight, dither)
            packed.append(_dithered(rotated / scale[:, None], steps, codebooks, dither))
        return replace(self, packed=torch.cat(packed))

    def magnitudes(self) -> list[Tensor]:
        return [self.steps.view(FP8).float(), self.codebooks, self.scale]

    def dequantize(self) -> Tensor:
        return RotatedInt8(expand_int4(self.packed, self.steps, self.codebooks), self.scale).dequantize()

    def arrange(self, ops: Operations, epilogue: Epilogue) -> Linear:
        packed, steps, codebooks, scale = (in_epilogue_order(x, epilogue) for x in self)
        return Int4Linear(epilogue, packed, steps, codebooks[::CODEBOOK_ROWS].contiguous(), scale)

    @staticmethod
    def arranged_bytes(n: int, k: int, tuning: Tuning) -> int:
        return n * (k // 2 + k // CODEBOOK_GROUP + 4) + n // CODEBOOK_ROWS * 16 * 4

    @staticmethod
    def kernels(tuning: Tuning) -> tuple[str, ...]:
        return ("expand_int4", "rotate_quantize", "int8_gemm")
