"""A question's operands, and how each kernel is given them in its own format."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.nibbles import CODEBOOK_ROWS, pack
from ..common.tensors import Tensors
from ..fp8.exponents import BLOCK, swizzle
from ..fp8.twin import FP8
from ..gpu import LONG_SUM
from .answers import Operations

TWOS_COMPLEMENT = (*range(8), *range(-8, 0))


@dataclass(frozen=True)
class Operand(Tensors):
    codes: Tensor  # [rows, K]
    row_scale: Tensor  # [rows]
    block_scales: Tensor  # [rows, K / the kernel's block]
    branch: Tensor  # [rows, rank], for the kernels that have one
    codebooks: int = 1  # how many different ones

    def times_blocks(self) -> Tensor:
        return (self.codes.unflatten(1, (self.block_scales.shape[1], -1)) * self.block_scales[..., None]).flatten(1)

    def values(self) -> Tensor:
        return self.times_blocks().float() * self.row_scale.float()[:, None]

    def scales(self) -> Tensor:
        return self.block_scales * self.row_scale[:, None]

    def exponents(self) -> Tensor:
        return (self.scales().log2().round() + 127).to(torch.uint8)

    def lengthened(self) -> "Operand":
        """Between zeros, so that it lies across the end of the first long sum."""
        zeros = LONG_SUM - self.codes.shape[1] // 2
        block_scales = F.pad(self.block_scales, [zeros // BLOCK] * 2, value=1)
        return replace(self, codes=F.pad(self.codes, [zeros] * 2), block_scales=block_scales)


Runner = Callable[..., Tensor | None]  # leaves its result in `out`, and returns what a branch should add to it


def int8_gemm(ops: Operations, a: Operand, b: Operand, *finish: object) -> None:
    ops.int8_gemm(a.times_blocks().to(torch.int8), a.row_scale, b.times_blocks().to(torch.int8), b.row_scale, *finish)


def fp8_gemm(ops: Operations, a: Operand, b: Operand, *finish: object) -> None:
    a_folded, b_folded = (ops.fold_exponents(x.codes.to(FP8), x.exponents()) for x in (a, b))
    ops.fp8_gemm(*a_folded, *b_folded, *finish)


def block_scaled_gemm(ops: Operations, a: Operand, b: Operand, *finish: object) -> None:
    ops.block_scaled_gemm(a.codes.to(FP8), swizzle(a.exponents()), b.codes.to(FP8), swizzle(b.exponents()), *finish)


def int4_gemm(ops: Operations, a: Operand, b: Operand, *finish: object) -> Tensor:
    weight = pack(b.codes), b.block_scales.to(torch.int8), b.row_scale, b.branch.bfloat16()
    ops.int4_gemm(pack(a.codes), a.scales(), a.branch.bfloat16(), *weight, *finish)
    return a.branch.cpu() @ b.branch.cpu().T


def _multiply_halved(a: Operand, weight: Tensor, out: Tensor) -> None:
    """Weights are expanded to twice their size, so that E2M1's 0.5 would be whole. On the CPU, which has no TF32."""
    out.copy_(a.values().cpu() @ weight.cpu().float().T / 2)


def expand_int4(ops: Operations, a: Operand, b: Operand, out: Tensor, *_finish: object) -> None:
    # A second codebook is the first doubled, with its rows' steps halved.
    gains = 1 + torch.arange(len(b.codes), device=out.device)[:, None] // CODEBOOK_ROWS % b.codebooks
    steps = (2 * b.scales() / gains).cpu().to(FP8).view(torch.uint8).to(out.device)
    codebooks = b.codes.new_tensor(TWOS_COMPLEMENT) * gains[::CODEBOOK_ROWS]
    _multiply_halved(a, ops.expand_int4(pack(b.codes), steps, codebooks), out)


def expand_low_rank(ops: Operations, a: Operand, b: Operand, out: Tensor, *_finish: object) -> Tensor:
    rank, column = (torch.arange(x.shape[1], device=out.device) // 64 for x in (b.branch, b.codes))
    down = 1.0 + (rank[:, None] + column) % 3
    codes, halves = (pack(b.codes), b.block_scales.to(torch.int8)), torch.full_like(b.row_scale, 0.5)
    _multiply_halved(a, ops.expand_low_rank(*codes, b.row_scale, b.branch.bfloat16(), down.bfloat16(), halves), out)
    return a.values().cpu() @ down.cpu().float().T @ b.branch.cpu().T
