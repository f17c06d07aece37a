"""`int4-a4`. Rotated INT4 for INT4 activations. A bf16 branch carries the weight's largest directions, unrounded."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.common.hadamard import convrot
from ...kernels.common.nibbles import INT4_GROUP, pack, unpack, unpack_scaled
from ...kernels.common.rounding import SMALLEST_PEAK, round_to_int8
from ...kernels.gemm import Epilogue, Vector, in_epilogue_order
from ...kernels.gpu import Tuning
from ...kernels.operations import Operations
from .int4 import CodebookInt4
from .int8 import Int8Linear, RotatedInt8, from_rotated_codes
from .precision import Linear, Precision, Rows, Weight, is_near, noise_like, row_chunks
from .stored import PACKED, Options, Part, Parts, StoredFormat, check_rotation, row_scale, scale_of

MOST_RANK, RANK_TILE = 128, 64
ITERATIONS = 3
# What a group's extreme is scaled to. The scale's sign puts it on the side that has -8; clipping it pays.
EXTREME = -8.4


def _w4a4_parts(n: int, k: int, options: Options) -> dict[str, Part]:
    check_rotation(k, options)
    return {"weight": Part(PACKED, [(n, k // 2)]), "weight_scale": row_scale(n)}


def _decode_w4a4(parts: Parts, rows: slice, options: Options) -> Tensor | RotatedInt8:
    signed = (unpack(parts["weight"][rows]).int() ^ 8) - 8
    return from_rotated_codes(signed, scale_of(parts, "weight_scale", rows), options)


def rank_of(k: int) -> int:
    return min(k // 32, MOST_RANK)


def stored_rank(k: int) -> int:
    return rank_of(k) + -rank_of(k) % RANK_TILE


def _largest_directions(weight: Tensor) -> Tensor:
    """Orthonormal rows [rank, K], by subspace iteration. `torch.svd_lowrank` would draw from the global generator."""
    seeded, k = torch.Generator().manual_seed(0), weight.shape[1]
    start = torch.randn(k, rank_of(k), generator=seeded, dtype=torch.float32, device="cpu")
    directions, size = start.to(weight.device), torch.linalg.vector_norm(weight).clamp_min(SMALLEST_PEAK)
    for _ in range(ITERATIONS):
        directions = torch.linalg.qr(weight.T @ (weight @ directions / size) / size).Q
    return directions.T.contiguous()


@dataclass(frozen=True)
class LowRankLinear(Linear):
    weight: "LowRankInt4"

    def apply(self, ops: Operations, rows: Rows, out: Tensor, vector: Vector = None) -> None:
        packed, multiples, scale, up, down, int8_scale = self.weight
        if ops.tuning.int4_stages:
            codes, scales, rotated = ops.quantize_int4(*rows)
            projected = F.linear(rotated, down)
            del rotated
            ops.int4_gemm(codes, scales, projected, packed, multiples, scale, up, out, self.epilogue, vector)
        else:
            as_int8 = Int8Linear(self.epilogue, ops.expand_low_rank(*self.weight), int8_scale, file_order=True)
            as_int8.apply(ops, rows, out, vector)


@dataclass(frozen=True)
class LowRankInt4(Weight):
    """The rotated weight is codes * multiples * scale + up @ down."""

    NAME, TOOLTIP = "int4-a4", "suits RTX 30 and 40. It also computes in 4 bits, and changes the picture the most."
    BITS, FALLBACK, EXPANDS, HIDDEN_COPIES, LOADING_BYTES = 4, CodebookInt4, True, 3, 10
    STORED, READS = {"convrot_w4a4": StoredFormat(_w4a4_parts, _decode_w4a4, bits=4)}, ("convrot_w4a4",)
    MARKER, KITCHEN_LAYOUT = {"format": "convrot_w4a4"}, ("TensorCoreConvRotW4A4Layout", {})

    packed: Tensor  # uint8 [N, K / 2], two's complement
    multiples: Tensor  # int8 [N, K / 64]
    scale: Tensor  # fp32 [N]
    up: Tensor  # bf16 [N, rank], padded with zeros to whole tiles
    down: Tensor  # bf16 [rank, K]
    int8_scale: Tensor  # fp32 [N], of the whole sum: for GPUs that run it with INT8 activations

    @classmethod
    def runs_as(cls, tuning: Tuning, is_files_own: bool, gpu: str) -> tuple[Precision, str | None]:
        if tuning.int4_stages:
            return cls, None
        notice = f"QuickDiT keeps the 4-bit weights of int4-a4, but computes in 8 bits, which is faster on {gpu}."
        return CodebookInt4 if is_files_own else cls, notice  # the same codes, without an empty branch

    @staticmethod
    def is_meant_by(options: Options, type_of: Callable[[str], str | None]) -> bool:
        return options.get("linear_dtype") != "int8"

    @classmethod
    def read(cls, parts: Parts, rows: slice, options: Options) -> "LowRankInt4":
        return cls.of_rows(parts["weight"][rows].view(torch.uint8), scale_of(parts, "weight_scale", rows))

    @classmethod
    def quantize(cls, weight: Tensor, dither: torch.Generator | None = None) -> "LowRankInt4":
        """Always to the nearest: `edited` keeps the small changes that this would erase."""
        directions = convrot(_largest_directions(weight := weight.float()))
        down = F.pad(directions, (0, 0, 0, -len(directions) % RANK_TILE)).bfloat16()
        return cls.stack(cls._beside(down, weight[rows]) for rows in row_chunks(weight.shape, weight.device))

    @classmethod
    def _beside(cls, down: Tensor, chunk: Tensor) -> "LowRankInt4":
        rotated = convrot(chunk)
        up = (rotated @ down.float().T).bfloat16()
        branch = up.float() @ down.float()
        groups = (rotated - branch).unflatten(1, (-1, INT4_GROUP))
        low, high = groups.aminmax(dim=2)
        multiples, scale = round_to_int8(high.where(high > -low, low) / EXTREME)
        steps = (multiples * scale[:, None])[..., None]
        packed = pack((groups / steps).where(steps != 0, 0).round().clamp(-8, 7).flatten(1))
        peak = (unpack_scaled(packed, multiples) * scale[:, None] + branch).abs().amax(1)
        return cls(packed, multiples, scale, up, down, peak.clamp_min(SMALLEST_PEAK) / 127)

    def edited(self, weight: Tensor, dither: torch.Generator) -> "LowRankInt4":
        packed = []
        for rows in row_chunks(weight.shape, weight.device):
            residual = convrot(weight[rows].float()) - self.up[rows].float() @ self.down.float()
            scales = self.multiples[rows] * self.scale[rows, None]
            if not is_near(residual, unpack_scaled(self.packed[rows], scales)):
                return self.quantize(weight)
            steps = scales.repeat_interleave(INT4_GROUP, 1)
            packed.append(
                pack(((residual / steps).where(steps != 0, 0) + noise_like(steps, dither)).floor().clamp(-8, 7))
            )
        return replace(self, packed=torch.cat(packed))

    @classmethod
    def of_rows(cls, packed: Tensor, scale: Tensor) -> "LowRankInt4":
        """Stock's `convrot_w4a4`, which has one scale a row. Its branch is zero."""
        n, k = len(packed), 2 * packed.shape[1]
        up, down = (scale.new_zeros(size, dtype=torch.bfloat16) for size in [(n, stored_rank(k)), (stored_rank(k), k)])
        multiples = packed.new_ones(n, k // INT4_GROUP, dtype=torch.int8)
        return cls(packed, multiples, scale, up, down, scale.abs().clamp_min(SMALLEST_PEAK))

    @classmethod
    def stack(cls, chunks: Iterable["LowRankInt4"]) -> "LowRankInt4":
        """They must have equal `down`."""
        packed, multiples, scale, up, down, int8_scale = zip(*chunks, strict=True)
        return cls(*map(torch.cat, (packed, multiples, scale, up, down[:1], int8_scale)))

    def dequantize(self) -> Tensor:
        residual = unpack_scaled(self.packed, self.multiples) * self.scale[:, None]
        return convrot(residual + self.up.float() @ self.down.float())

    def arrange(self, ops: Operations, epilogue: Epilogue) -> Linear:
        by_rows = {name: in_epilogue_order(x, epilogue) for name, x in vars(self).items() if name != "down"}
        return LowRankLinear(epilogue, replace(self, **by_rows))

    @staticmethod
    def arranged_bytes(n: int, k: int, tuning: Tuning, dtype: torch.dtype) -> int:
        return n * (k // 2 + k // INT4_GROUP + 8) + 2 * stored_rank(k) * (n + k)

    @staticmethod
    def kernels(tuning: Tuning) -> tuple[str, ...]:
        return (
            ("quantize_int4", "int4_gemm")
            if tuning.int4_stages
            else ("expand_low_rank", "rotate_quantize", "int8_gemm")
        )
