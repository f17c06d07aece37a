"""A question's operands, and how each kernel is given them in its own format."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.four_bit import Branch, FourBitRows
from ..common.nibbles import CODEBOOK_ROWS, pack
from ..common.tensors import Tensors
from ..fp8.exponents import BLOCK, swizzle
from ..fp8.twin import FP8
from ..gpu import LONG_SUM
from .answers import Operations

TWOS_COMPLEMENT = (*range(8), *range(-8, 0))
E2M1_OF_INTEGER = (0b000, 0b010, 0b100, 0b101, 0b110, 0, 0b111)  # 5 has none
E4M3_OF_INTEGER = {1: 0x38, 2: 0x40, 4: 0x48, 448: 0x7E}


@dataclass(frozen=True)
class Operand(Tensors):
    codes: Tensor  # [rows, K]
    row_scale: Tensor  # [rows]
    block_scales: Tensor  # [rows, K / the kernel's block]
    branch: Tensor  # [rows, RANK] in whole numbers under `row_scale`, for the kernels that have one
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


def _four_bit_rows(x: Operand, packed: Tensor) -> Tensor:
    return torch.cat([x.branch.to(torch.int8).view(torch.uint8), packed], 1)


def _four_bit_input(a: Operand, packed: Tensor, scales: Tensor, blocks: Tensor | None = None) -> FourBitRows:
    """The questions without a branch run the kernel without one."""
    has_branch, device = bool(a.branch.any()), packed.device
    rows = FourBitRows.empty(len(packed), a.codes.shape[1], blocks is not None, has_branch, device)
    rows.set_scales(torch.cat([a.row_scale[:, None] * has_branch, scales], 1))
    return replace(rows, codes=_four_bit_rows(a, packed), blocks=blocks)


def _branch_of(a: Operand, b: Operand) -> Tensor:
    return (a.branch * a.row_scale[:, None]).cpu() @ (b.branch * b.row_scale[:, None]).cpu().T


def int4_gemm(ops: Operations, a: Operand, b: Operand, *finish: object) -> Tensor:
    rows = _four_bit_input(a, pack(a.codes), a.scales())
    ops.int4_gemm(rows, _four_bit_rows(b, pack(b.times_blocks())), b.row_scale, *finish)
    return _branch_of(a, b)


def _e2m1_bytes(x: Operand) -> tuple[Tensor, Tensor]:
    """The codes and the swizzled scales, from the tables above and not by our quantizer."""
    nibbles = x.codes.new_tensor(E2M1_OF_INTEGER, dtype=torch.uint8)[x.codes.abs().long()] | (x.codes < 0).byte() << 3
    scales = nibbles.new_zeros(x.block_scales.shape)
    for value, byte in E4M3_OF_INTEGER.items():
        scales.masked_fill_(x.block_scales == value, byte)
    return nibbles[:, 0::2] << 4 | nibbles[:, 1::2], swizzle(scales)


def nvfp4_gemm(ops: Operations, a: Operand, b: Operand, *finish: object) -> Tensor:
    (a_packed, a_blocks), (b_packed, b_blocks) = _e2m1_bytes(a), _e2m1_bytes(b)
    rows = _four_bit_input(a, a_packed, a.row_scale[:, None], a_blocks)
    ops.nvfp4_gemm(rows, _four_bit_rows(b, b_packed), b.row_scale, b_blocks, *finish)
    return _branch_of(a, b)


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
    branch = Branch((1 + (rank[:, None] + column) % 3).to(torch.int8), torch.full_like(b.row_scale[:1], 1 / 128))
    _multiply_halved(a, ops.expand_low_rank(_four_bit_rows(b, pack(b.times_blocks())), 2 * b.row_scale, branch), out)
    return a.values().cpu() @ branch.down.cpu().float().T @ (b.branch * b.row_scale[:, None]).cpu().T / 128
