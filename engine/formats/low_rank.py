"""What the precisions with 4-bit activations share: an INT8 branch that carries a weight's largest directions."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from ...kernels.common.four_bit import RANK, Branch, split
from ...kernels.common.hadamard import convrot, sylvester
from ...kernels.common.rounding import SMALLEST_PEAK, round_to_int8
from ...kernels.gemm import Epilogue, in_epilogue_order
from .precision import Weight, near_rows, row_chunks

Same = TypeVar("Same", bound="LowRankWeight")
ITERATIONS = 3
# One scale serves a row's branch and its 4-bit codes, so that the GEMM keeps a single sum. It is at least the RMS of
# the branch over BRANCH_STEPS, and then INT8 holds UP_DEVIATIONS of the branch's values. The codes make up any rest.
BRANCH_STEPS, UP_DEVIATIONS = 6, 4.5


def rms(rows: Tensor) -> Tensor:
    """[N, 1]."""
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True) * rows.shape[1] ** -0.5


def _up_step(k: int) -> float:
    """Of `up`, in a row's scales, were `down` of unit length."""
    return BRANCH_STEPS * UP_DEVIATIONS / 127 * (k / RANK) ** 0.5


def _largest_directions(weight: Tensor) -> Tensor:
    """[RANK, K], by subspace iteration. `torch.svd_lowrank` would draw from the global generator.

    They are mixed, so that all of a row's RANK values are about as large, and INT8 rounds them alike.
    """
    seeded, k = torch.Generator().manual_seed(0), weight.shape[1]
    start = torch.randn(k, rank := min(k // 32, RANK), generator=seeded, dtype=torch.float32, device="cpu")
    directions, size = start.to(weight.device), torch.linalg.vector_norm(weight).clamp_min(SMALLEST_PEAK)
    for _ in range(ITERATIONS):
        directions = torch.linalg.qr(weight.T @ (weight @ directions / size) / size).Q
    return sylvester(RANK, weight.device)[:, :rank].float() @ directions.T * RANK**-0.5


@dataclass(frozen=True)
class LowRankWeight(Weight):
    """The weight is (the 4-bit values + up @ down * down_scale) * scale, and `down` is rotated."""

    BITS, LOADING_BYTES = 4, 10

    codes: Tensor  # uint8 [N, RANK + K / 2]: `up` in INT8, then the 4-bit codes
    scale: Tensor  # fp32 [N]
    finer_scales: Tensor  # [N, ...]: each subclass says what they are
    down: Tensor  # int8 [RANK, K]
    down_scale: Tensor  # fp32 [1]
    has_branch: bool  # a file's codes have none, and zeros in its place

    @staticmethod
    @abstractmethod
    def as_coded(rows: Tensor) -> Tensor:
        """Between a weight's columns and those of its 4-bit codes, either way."""

    @staticmethod
    @abstractmethod
    def row_scales(residual: Tensor, least: Tensor) -> Tensor:
        """[N, 1], for what the branch leaves of some rows."""

    @staticmethod
    @abstractmethod
    def encode(residual: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        """Both over their row's scale -> the packed codes, and the finer scales."""

    @abstractmethod
    def values(self, rows: slice) -> Tensor:
        """Of the 4-bit codes, in fp32."""

    @abstractmethod
    def dithered(self, rows: slice, residual: Tensor, dither: torch.Generator) -> Tensor:
        """Packed codes for other `values`, under the same scales."""

    @property
    def branch(self) -> Branch:
        return Branch(self.down, self.down_scale)

    @classmethod
    def _coded_down(cls, down: Tensor, down_scale: Tensor) -> Tensor:
        return cls.as_coded(convrot(down * down_scale))

    @classmethod
    def without_branch(cls: type[Same], packed: Tensor, scale: Tensor, finer_scales: Tensor) -> Same:
        codes = torch.cat([packed.new_zeros(len(packed), RANK), packed], 1)
        down = packed.new_zeros(RANK, 2 * packed.shape[1], dtype=torch.int8)
        return cls(codes, scale, finer_scales, down, scale.new_zeros(1), has_branch=False)

    @classmethod
    def quantize(cls: type[Same], weight: Tensor, dither: torch.Generator | None = None) -> Same:
        """Always to the nearest: `edited` keeps the small changes that this would erase."""
        down, step = round_to_int8(convrot(_largest_directions(weight := weight.float())), (0, 1))
        coded = cls._coded_down(down, down_scale := step[None] * _up_step(weight.shape[1]))
        chunks = (cls._beside(coded, cls.as_coded(weight[rows])) for rows in row_chunks(weight.shape, weight.device))
        codes, scale, finer_scales = map(torch.cat, zip(*chunks, strict=True))
        return cls(codes, scale, finer_scales, down, down_scale, has_branch=True)

    @classmethod
    def _beside(cls, down: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Both as coded -> the codes, scale and finer scales of those rows."""
        branch = (projected := rows @ down.T * _up_step(rows.shape[1]) ** -2) @ down
        scale = cls.row_scales(rows - branch, (rms(branch) / BRANCH_STEPS).clamp_min(SMALLEST_PEAK))
        branch = (up := (projected / scale).round().clamp(-127, 127)) @ down
        packed, finer_scales = cls.encode(rows / scale - branch, branch)
        return torch.cat([up.to(torch.int8).view(torch.uint8), packed], 1), scale[:, 0], finer_scales

    @classmethod
    def stack(cls: type[Same], chunks: Iterable[Same]) -> Same:
        """They must have one branch."""
        listed = list(chunks)
        codes, scale, finer_scales, *_ = zip(*listed, strict=True)
        return replace(listed[0], codes=torch.cat(codes), scale=torch.cat(scale), finer_scales=torch.cat(finer_scales))

    def in_order_of(self: Same, epilogue: Epilogue) -> Same:
        if epilogue is not Epilogue.SWIGLU:
            return self
        codes, scale, finer_scales = (
            in_epilogue_order(x, epilogue) for x in (self.codes, self.scale, self.finer_scales)
        )
        return replace(self, codes=codes, scale=scale, finer_scales=finer_scales)

    def edited(self: Same, weight: Tensor, dither: torch.Generator) -> Same:
        """Row by row, under the same `down`. Quantized anew, a row that moved little would snap back to its codes."""
        down = self._coded_down(*self.branch)
        codes, scale, finer_scales = self.codes.clone(), self.scale.clone(), self.finer_scales.clone()
        up, packed = split(codes)
        for rows in row_chunks(weight.shape, weight.device):
            coded = self.as_coded(weight[rows].float())
            residual = coded / scale[rows, None] - up[rows].float() @ down
            is_far = ~near_rows(residual, self.values(rows))
            packed[rows] = self.dithered(rows, residual, dither)
            if is_far.any():
                for field, anew in zip((codes, scale, finer_scales), self._beside(down, coded[is_far]), strict=True):
                    field[rows][is_far] = anew
        return replace(self, codes=codes, scale=scale, finer_scales=finer_scales)

    def dequantize(self) -> Tensor:
        branch = split(self.codes)[0].float() @ self._coded_down(*self.branch)
        return self.as_coded(branch.add_(self.values(slice(0, len(self.codes)))).mul_(self.scale[:, None]))


def low_rank_bytes(n: int, k: int) -> int:
    """Without the finer scales."""
    return n * (RANK + k // 2 + 4) + RANK * k + 4
