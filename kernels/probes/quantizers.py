"""The question for the kernels that quantize a layer's input. They compile anew for each width."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..common.hadamard import convrot, transpose_groups
from ..common.nibbles import INT4_GROUP, unpack_scaled
from ..fp8.exponents import BLOCK, swizzled_shape, unswizzle
from ..fp8.twin import FP8, widen
from ..quantize import INT4_PEAK
from .answers import Answer, Check, Operations, Probe, Use

ROWS = 3
TOLERANCE = 0.08  # the rotation rounds to bf16 twice; any two of the values differ by a quarter
VALUES = (7, -4, 2, 3, -7, 5, -2)  # seven, so that no power of two moves one onto its like


def rotate_quantize(ops: Operations, check: Check, x: Tensor, modulation: Tensor | None) -> list[Tensor]:
    codes, scale = (part.cpu() for part in ops.rotate_quantize(x, modulation, 0.0, check.file_order))
    return [(codes if check.file_order else transpose_groups(codes)) * scale[:, None]]


def quantize_int4(ops: Operations, check: Check, x: Tensor, modulation: Tensor | None) -> list[Tensor]:
    packed, scales, rotated = (part.cpu() for part in ops.quantize_int4(x, modulation, 0.0))
    return [unpack_scaled(packed, scales) * (INT4_PEAK / 7), rotated]  # each group's 7 was clipped from there


def quantize_fp8(ops: Operations, check: Check, x: Tensor, modulation: Tensor | None) -> list[Tensor]:
    codes, scale = ops.quantize_fp8(x, modulation, 0.0)
    return [codes.cpu().float() * scale.cpu()[:, None]]


def quantize_mxfp8(ops: Operations, check: Check, x: Tensor, modulation: Tensor | None) -> list[Tensor]:
    codes = x.new_empty(x.shape, dtype=FP8)
    swizzled = x.new_empty(math.prod(swizzled_shape(*x.shape)), dtype=torch.uint8)
    ops.quantize_mxfp8(x, modulation, 0.0, codes, swizzled)
    return [widen(codes.cpu(), unswizzle(swizzled.cpu(), slice(0, ROWS), check.width // BLOCK))]


def _answers(
    run: Callable, rotates: bool, grouped: bool, ops: Operations, device: torch.device, check: Check
) -> list[Answer]:
    """The input is such that, once normalized and rotated, it is whole numbers, which every format holds."""
    column = torch.arange(check.width)
    values = torch.tensor(VALUES, dtype=torch.float32)[column % len(VALUES)]
    if grouped:
        values *= 1 + column // INT4_GROUP % 2
    row = convrot(values[None]) if rotates else values[None]
    if check.modulated:  # LayerNorm makes these rows of signs again, and the modulation makes that the row
        signs, sizes = 1 - 2 * (column % 2), torch.ones(ROWS, 1)
        x, modulation = signs * (1.0 + torch.arange(ROWS)[:, None]) + 2, (row[0] * signs - 1).to(device, check.dtype)
    else:
        sizes = 4.0 ** torch.arange(ROWS)[:, None]
        x, modulation = row * sizes, None
    results = run(ops, check, x.to(device, check.dtype), modulation)
    return [
        Answer(f"rows of {', '.join(map(str, VALUES))}", found.float(), values * sizes, {}, tolerance=TOLERANCE)
        for found in results
    ]


def of_quantizer(run: Callable, rotates: bool = False, grouped: bool = False, two_orders: bool = False) -> Probe:
    """`run` calls the kernel, and decodes each result that stands for the rows. `grouped`: a row has many scales."""

    def variant(check: Check, use: Use) -> Check:
        return check._replace(width=use.width, modulated=use.modulated, file_order=two_orders and use.file_order)

    return Probe(partial(_answers, run, rotates, grouped), variant)
