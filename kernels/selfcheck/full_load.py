"""A GEMM or an attention that fills the GPU, run twice and held against its twin.

The other questions fit a block or two. A race, or a fault in a block's second tile, shows only when all are busy.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..gemm import Epilogue
from ..gpu import multiprocessors
from ..operations import Operations, twins
from ..probes.answers import Check
from ..probes.operands import RUNNERS, Operand
from ..probes.rope import known_norm_rope, placed_on

N, K, RANK, HEADS, PREFIX = 2048, 1024, 128, 8, 300
ROWS_A_MULTIPROCESSOR = 48  # three of a GEMM's tiles, or at least three of attention's blocks
TOLERANCE = 0.1  # of a result's own size, plus that of the typical one
Run = Callable[[Operations], Tensor]


def _gemm(check: Check, rows: int, generator: torch.Generator) -> Run:
    (run, block), n = RUNNERS[check.kernel], N + 128 * check.ragged

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=generator, device=generator.device).float()

    def operand(count: int) -> Operand:
        """In numbers that every format holds, scaled so that a result is about 1."""
        scales = 0.5 ** integers(5, 6, count), integers(1, 2, count, K // block)
        made = Operand(integers(-7, 7, count, K), *scales, integers(-2, 2, count, RANK) / 8)
        return made.lengthened() if check.long else made

    a, b, swiglu = operand(rows), operand(n), check.epilogue is Epilogue.SWIGLU
    before = (integers(-8, 8, rows, n // 2 if swiglu else n) / 8).to(check.dtype)
    vector = None if swiglu or check.epilogue is Epilogue.STORE else (integers(1, 5, n) / 4).to(check.dtype)

    def product(ops: Operations) -> Tensor:
        run(ops, a, b, out := before.clone(), check.epilogue, vector)
        return out

    return product


def _attention(check: Check, rows: int, generator: torch.Generator) -> Run:
    device = generator.device
    q, k, v = torch.randn(3, rows, HEADS, check.width, generator=generator, device=device, dtype=check.dtype)
    mask = torch.arange(rows, device=device)[None] % 7 > 0 if check.masked else None
    known = known_norm_rope(rows, check.width)
    norm_rope = placed_on(device, check.dtype, known._replace(weight=known.weight / 2)) if check.rope else None

    def attention(ops: Operations) -> Tensor:
        prefix = None if check.masked else ops.quantize_keys(v[:PREFIX], k[:PREFIX])
        ops.attend(q, prefix, ops.quantize_keys(k, v, norm_rope, mask), out := torch.zeros_like(q), norm_rope)
        return out

    return attention


def applies_to(check: Check) -> bool:
    return check.kernel == "attention" or check.kernel.endswith("gemm")


class NotChecked(Exception):
    """Torch could not make the job or its expected result, as when VRAM is short. That says nothing of the kernel."""


def fault_under_load(ops: Operations, device: torch.device, check: Check) -> str | None:
    rows = ROWS_A_MULTIPROCESSOR * multiprocessors(device) + 5
    job = _attention if check.kernel == "attention" else _gemm
    try:
        run = job(check, rows, torch.Generator(device).manual_seed(0))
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
