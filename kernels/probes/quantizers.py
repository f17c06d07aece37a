"""The question for the kernels that quantize a layer's input. They compile anew for each width."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.four_bit import RANK, Branch
from ..common.hadamard import convrot, transpose_groups
from ..fp8.exponents import BLOCK, swizzled_shape, unswizzle
from ..fp8.twin import FP8, widen
from ..gemm.twin import values_of
from .answers import Answer, Check, Operations, Probe, Use

ROWS = 3
TOLERANCE = 0.08  # the rotation rounds to bf16 twice; any two of the values differ by a quarter
VALUES = (7, -4, 2, 3, -7, 5, -2)  # seven, so that no power of two moves one onto its like
E2M1_VALUES = (6, -4, 2, 3, -6, 1, -2)


def rotate_quantize(ops: Operations, check: Check, x: Tensor, modulation: Tensor | None) -> list[Tensor]:
    codes, scale = (part.cpu() for part in ops.rotate_quantize(x, modulation, 0.0, check.file_order))
    return [(codes if check.file_order else transpose_groups(codes)) * scale[:, None]]


def four_bit_codes(operation: str, ops: Operations, check: Check, x: Tensor, modulation: Tensor | None) -> list[Tensor]:
    return [values_of(getattr(ops, operation)(x, modulation, 0.0, None).map(Tensor.cpu))[1]]


def four_bit_branch(
    operation: str, ops: Operations, check: Check, x: Tensor, modulation: Tensor | None
) -> list[Tensor]:
    """This branch picks evenly spaced channels."""
    down = 2 * (torch.arange(check.width) == torch.arange(0, check.width, check.width // RANK)[:, None])
    branch = Branch(down.to(x.device, torch.int8), x.new_full((1,), 0.5, dtype=torch.float32))
    return [values_of(getattr(ops, operation)(x, modulation, 0.0, branch).map(Tensor.cpu))[0]]


def quantize_fp8(ops: Operations, check: Check, x: Tensor, modulation: Tensor | None) -> list[Tensor]:
    codes, scale = ops.quantize_fp8(x, modulation, 0.0)
    return [codes.cpu().float() * scale.cpu()[:, None]]


def quantize_mxfp8(ops: Operations, check: Check, x: Tensor, modulation: Tensor | None) -> list[Tensor]:
    codes = x.new_empty(x.shape, dtype=FP8)
    swizzled = x.new_empty(math.prod(swizzled_shape(*x.shape)), dtype=torch.uint8)
    ops.quantize_mxfp8(x, modulation, 0.0, codes, swizzled)
    return [widen(codes.cpu(), unswizzle(swizzled.cpu(), slice(0, ROWS), check.width // BLOCK))]


class Asking(NamedTuple):
    run: Callable  # calls the kernel, and decodes each result that stands for the rows, or for evenly spaced columns
    rotates: bool = False
    group: int = 2**30  # of columns. Every other one is doubled
    values: tuple[int, ...] = VALUES


def _answers(ops: Operations, device: torch.device, check: Check, asking: Asking) -> Iterator[Answer]:
    """The input is such that, once normalized and rotated, it is whole numbers, which its format holds."""
    column = torch.arange(check.width)
    values = torch.tensor(asking.values, dtype=torch.float32)[column % 7] * (1 + column // asking.group % 2)
    row = convrot(values[None]) if asking.rotates else values[None]
    if check.modulated:  # LayerNorm makes these rows of signs again, and the modulation makes that the row
        signs, sizes = 1 - 2 * (column % 2), torch.ones(ROWS, 1)
        x, modulation = signs * (1.0 + torch.arange(ROWS)[:, None]) + 2, (row[0] * signs - 1).to(device, check.dtype)
    else:
        sizes = 4.0 ** torch.arange(ROWS)[:, None]
        x, modulation = row * sizes, None
    for found in asking.run(ops, check, x.to(device, check.dtype), modulation):
        expected = values[:: check.width // found.shape[1]] * sizes
        yield Answer(f"rows of {', '.join(map(str, asking.values))}", found.float(), expected, {}, tolerance=TOLERANCE)


def of_quantizer(*askings: Asking, two_orders: bool = False) -> Probe:
    def answers(ops: Operations, device: torch.device, check: Check) -> list[Answer]:
        return [answer for asking in askings for answer in _answers(ops, device, check, asking)]

    def variant(check: Check, use: Use) -> Check:
        return check._replace(width=use.width, modulated=use.modulated, file_order=two_orders and use.file_order)

    return Probe(answers, variant)


def of_four_bit_quantizer(operation: str, rotates: bool, group: int, values: tuple[int, ...] = VALUES) -> Probe:
    codes = Asking(partial(four_bit_codes, operation), rotates, group, values)
    return of_quantizer(codes, Asking(partial(four_bit_branch, operation), rotates=True))
