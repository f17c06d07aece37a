"""A GEMM or an attention that fills the GPU, run twice and held against its twin.

The other questions fit a block or two. A race, or a fault in a block's second tile, shows only when all are busy.
"""

import torch

from ..gpu import multiprocessors
from ..operations import PROBES, Operations, twins
from ..probes.answers import Check

ROWS_A_MULTIPROCESSOR = 48  # three of a GEMM's tiles, or at least three of attention's blocks
TOLERANCE = 0.1  # of a result's own size, plus that of the typical one


class NotChecked(Exception):
    """Torch could not make the job or its expected result, as when VRAM is short. That says nothing of the kernel."""


def fault_under_load(ops: Operations, device: torch.device, check: Check) -> str | None:
    rows = ROWS_A_MULTIPROCESSOR * multiprocessors(device) + 5
    try:
        run = PROBES[check.kernel].under_load(check, rows, torch.Generator(device).manual_seed(0))
        expected = run(twins(ops.tuning)).float()
    except RuntimeError as error:
        raise NotChecked(str(error).partition("\n")[0]) from None
    first, second = run(ops), run(ops)
    floor = TOLERANCE * expected.square().mean().sqrt().item()
    if wrong := int((~torch.isclose(first.float(), expected, TOLERANCE, floor)).sum()):
        return f"with the GPU full, {wrong:,} of {first.numel():,} results are not those of the PyTorch version"
    if unequal := int((first != second).sum()):
        return f"with the GPU full, {unequal:,} of {first.numel():,} results change from one call to the next"
    return None
