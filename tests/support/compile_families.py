"""Compiles what the model families launch, at their real widths, and prints each kernel's spilled bytes as JSON.

A process of its own, as `compile_kernels` is.
"""

import json
import sys
from itertools import product

import torch

from quickdit.engine.formats import BlockFp8
from quickdit.engine.single_layers import fits_kernels
from quickdit.kernels import gpu, operations
from quickdit.kernels.attention.grouped import attend_in_groups
from quickdit.kernels.gemm.warp import COLUMNS

from .compile_kernels import compile_instead_of_launching, empty, empty_weight, formats_of, name_of, spilled_bytes
from .family_widths import SHAPES

ROWS = 128
DTYPES = (torch.bfloat16, torch.float16)  # ComfyUI runs Wan and Z-Image in fp16
HEADS = [(128, False), (128, True), (64, False)]  # a head's size, and whether a mask hides padding


def main(generation):
    compiled, ops = compile_instead_of_launching(generation), operations.fused(gpu.tuning_for(generation))
    report = []

    def note(what):
        report.extend(
            [name_of(kernel), what, spilled_bytes(kernel)] for kernel in list(compiled.values())[len(report) :]
        )

    kinds = dict.fromkeys(formats_of(ops.tuning) + [BlockFp8] * ops.tuning.has_fp8)  # RTX 40's FP8, though INT8 wins
    # N is an argument of every kernel, which is compiled only for whether N ends inside a tile.
    shapes = sorted({(COLUMNS + n % COLUMNS, k) for n, k in filter(fits_kernels, SHAPES)})
    for kind, (n, k) in product(kinds, shapes):
        weight = empty_weight(kind, n, k)
        for dtype in DTYPES:
            for bias in (None, empty(n, dtype=dtype)):
                weight.multiply(ops, empty(ROWS, k, dtype=dtype), empty(ROWS, n, dtype=dtype), bias)
            note(f"{kind.NAME}, K of {k}, {dtype}")
    for dtype, (head_dim, masked) in product(DTYPES, HEADS):
        x, mask = empty(1, 2, ROWS, head_dim, dtype=dtype), torch.ones(1, ROWS, dtype=torch.bool) if masked else None
        attend_in_groups(ops, x, x, x, mask, None, None, False)
        note(f"heads of {head_dim}, {dtype}, {masked=}")
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
