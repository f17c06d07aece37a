"""`int4`. Rotated 4-bit codes that a codebook and a step for each 16 take to INT8: stock's `asym_w4a8_int8`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...kernels.common.hadamard import GROUP, convrot
from ...kernels.common.nibbles import CODEBOOK_GROUP, CODEBOOK_ROWS, pack, unpack
from ...kernels.common.rounding import SMALLEST_PEAK
from ...kernels.expand.twin import expand_int4
from ...kernels.fp8.twin import FP8
from ...kernels.gemm import Epilogue, Vector, in_epilogue_order
from ...kernels.gpu import Tuning
from ...kernels.operations import Operations
from ..log import logger
from .int8 import Int8Linear, RotatedInt8, from_rotated_codes
from .precision import Linear, QuantizedByRows, Rows, near_rows, noise_like, row_chunks
from .stored import FLOATS, PACKED, Options, Part, Parts, StoredFormat, check_rotation, rotation_group, scale_of

# Fitted by Lloyd's method to Gaussian groups, as the rotation makes them, under the search below.
_LEVELS = (0.0501, 0.1524, 0.26, 0.374, 0.499, 0.6382, 0.8114, 1.0)
CODEBOOK = (*(-level for level in reversed(_LEVELS)), *_LEVELS)
STEPS_TRIED = (-1, 1, 2)  # FP8 numbers up from a group's peak, besides the nearest


def _grouped(bits: int) -> StoredFormat:
    """Codes that a scale for each group takes to the INT8 grid."""

    def parts_of(n: int, k: int, options: Options) -> dict[str, Part]:
        check_rotation(k, options)
        if type(group := options.get("group_size", 16)) is not int or group < 1 or k % group:
            raise ValueError(f"its group_size, {group!r}, must divide {k}")
        return {
            "weight": Part(PACKED, [(n, k * bits // 8)]),
            "weight_s_rel": Part(("F8_E4M3", "U8", *FLOATS), [(n, k // group)]),
            "weight_s_channel": Part(FLOATS, [(n,)]),
            "weight_codebook": Part(FLOATS, [(1 << bits,)], required=False),
            "weight_correction": Part(FLOATS, [(k // group, n)], required=False),
        }

    def decode(parts: Parts, rows: slice, options: Options) -> Tensor | RotatedInt8:
        packed, relative = parts["weight"][rows], parts["weight_s_rel"][rows]
        nibbles = packed.shape[1] * 4 // bits
        codes = unpack(packed[:, :nibbles]).int()
        if bits > 4:  # the top bits follow in a plane of their own
            codes |= unpack(packed[:, nibbles:], bits - 4) << 4
        levels = parts["weight_codebook"].float()[codes] if "weight_codebook" in parts else codes - (1 << bits - 1)
        relative = relative.view(torch.float8_e4m3fn) if relative.dtype == torch.uint8 else relative
        grid = (levels.unflatten(1, (relative.shape[1], -1)) * relative.float()[..., None]).round().clamp(-127, 127)
        scale = scale_of(parts, "weight_s_channel", rows) + 0 * grid.sum((1, 2))  # a NaN must not hide in the codes
        if "weight_correction" not in parts:
            return from_rotated_codes(grid.flatten(1), scale, options)
        rotated = grid * scale[:, None, None] + parts["weight_correction"].T[rows, :, None].float()
        return convrot(rotated.flatten(1), rotation_group(options))

    return StoredFormat(parts_of, decode, bits)


@dataclass(frozen=True)
class Int4Linear(Linear):
    packed: Tensor
    steps: Tensor
    codebooks: Tensor  # fp32 [N / 64, 16]
    scale: Tensor

    def apply(self, ops: Operations, rows: Rows, out: Tensor, vector: Vector = None) -> None:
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
    NAME, TOOLTIP = "int4", "needs the least memory."
    BITS, FALLBACK, EXPANDS, OLD_COMFYUI_READS = 4, RotatedInt8, True, False
    STORED, READS = {"asym_w4a8_int8": _grouped(4), "w6a8_int8": _grouped(6)}, ("asym_w4a8_int8", "convrot_w4a4")
    MARKER = {"format": "asym_w4a8_int8", "group_size": CODEBOOK_GROUP, "convrot_groupsize": GROUP}
    KITCHEN_LAYOUT = "AsymW4A8Int8Layout", {}
    WRITES = {"weight": "I8", "weight_s_rel": "F8_E4M3", "weight_s_channel": "F32", "weight_codebook": "F32"}

    packed: Tensor  # uint8 [N, K / 2]
    steps: Tensor  # FP8 as bytes [N, K / 16]
    codebooks: Tensor  # fp32 [N, 16]: a layer has one, but the layers that share a product may differ
    scale: Tensor  # fp32 [N]

    @staticmethod
    def is_meant_by(options: Options, type_of: Callable[[str], str | None]) -> bool:
        if options["format"] == "convrot_w4a4":
            return options.get("linear_dtype") == "int8"
        has_our_steps = type_of("weight_s_rel") in ("F8_E4M3", "U8") and not type_of("weight_correction")
        return has_our_steps and not options.get("group_size", CODEBOOK_GROUP) % CODEBOOK_GROUP

    @classmethod
    def read(cls, parts: Parts, rows: slice, options: Options) -> "CodebookInt4":
        packed = parts["weight"][rows].view(torch.uint8)
        uniform = torch.arange(-8, 8, dtype=torch.float32, device=packed.device).expand(len(packed), -1)
        if options["format"] == "convrot_w4a4":  # each code plus 8, under steps of 1.0
            ones = packed.new_full((len(packed), 2 * packed.shape[1] // CODEBOOK_GROUP), 0x38)
            return cls(packed ^ 0x88, ones, uniform, scale_of(parts, "weight_scale", rows))
        steps = parts["weight_s_rel"][rows].view(torch.uint8)
        steps = steps.repeat_interleave(options.get("group_size", CODEBOOK_GROUP) // CODEBOOK_GROUP, 1)
        codebooks = parts.get("weight_codebook", uniform).float().expand(len(packed), -1)
        return cls(packed, steps, codebooks, scale_of(parts, "weight_s_channel", rows))

    def written(self, layer: str) -> Iterable[Tensor]:
        if len(self.codebooks.unique(dim=0)) == 1:
            return self.packed, self.steps, self.scale, self.codebooks[0]
        logger.warning("QuickDiT quantizes %s again, since its halves have different codebooks.", layer)
        return self.quantize(self.dequantize()).written(layer)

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
            if not near_rows(rotated, expand_int4(codes, steps, codebooks) * scale[:, None]).all():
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
    def arranged_bytes(n: int, k: int, tuning: Tuning, dtype: torch.dtype) -> int:
        return n * (k // 2 + k // CODEBOOK_GROUP + 4) + n // CODEBOOK_ROWS * 16 * 4

    @staticmethod
    def kernels(tuning: Tuning) -> tuple[str, ...]:
        return ("expand_int4", "rotate_quantize", "int8_gemm")
