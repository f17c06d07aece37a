"""Launches `four_bit.cu`, and then the branch's first product."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..common.four_bit import Branch, FourBitRows
from ..gemm.four_bit import add_branch_
from . import LEAST_STEP, ROW_PEAK, STEP_OVER_RMS
from .rotate import row_arguments, row_kernel

SOURCE = Path(__file__).with_suffix(".cu")
CONSTANTS = {"FILE_ORDER": True, "STEP_OVER_RMS": STEP_OVER_RMS, "LEAST_STEP": LEAST_STEP, "ROW_PEAK": ROW_PEAK}


def _quantize(is_nvfp4: bool, x: Tensor, modulation: Tensor | None, eps: float, branch: Branch | None) -> FourBitRows:
    (m, k), inputs = x.shape, row_arguments(x, modulation, eps)
    rows = FourBitRows.empty(m, k, is_nvfp4, branch is not None, x.device)
    int8 = branch and (x.new_empty(m, k, dtype=torch.int8), x.new_empty(m, dtype=torch.float32))
    outputs = rows.codes, rows.blocks, rows.factors, rows.factors.stride(0), *(int8 or (None, None))
    kernel = row_kernel(
        SOURCE, "quantize_four_bit_kernel", x.dtype, k, modulation is not None, NVFP4=is_nvfp4, **CONSTANTS
    )
    kernel.launch(x.device, m, *inputs, *outputs)
    if branch and int8:
        add_branch_(rows, *int8, branch)
    return rows


quantize_int4, quantize_nvfp4 = partial(_quantize, False), partial(_quantize, True)
