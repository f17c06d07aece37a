"""Questions for the GEMMs, and for the kernels that expand weights for them. Each adds one thing that can go wrong."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gemm import SWIGLU_GROUP, Epilogue
from ..gpu import LONG_SUM
from .answers import Answer, Check, Operations, Probe, Use
from .operands import Operand, Runner

M, N, RAGGED_N, FULL_N, K, RANK = 130, 256, 384, 2048, 1024, 128
BEFORE = 0.5  # what ADD_GATED finds in its output
E2M1 = "it reads INT4 as E2M1"


class Question(NamedTuple):
    """Every row of a is `a`, and every row of b is `b`, each followed by zeros."""

    text: str
    a: tuple[int, ...]
    b: tuple[int, ...]
    expected: int
    misreadings: Mapping[str, tuple[int, ...]] = {}  # of both operands, or of one
    cause: str | None = None
    scaled: bool = False


_RISING = tuple(1 + k // 256 for k in range(K))
QUESTIONS = [
    Question("64 products of 1", (1,) * 64, (1,) * 64, 64, {E2M1: (16, 32)}),
    Question("64 products of 7", (7,) * 64, (7,) * 64, 3136, {E2M1: (2304, 2688)}),
    Question("64 products of 3 and -2", (3,) * 64, (-2,) * 64, -384, {"it drops signs": (384, 2688, 48768)}),
    Question("32 times (1, 2) . (1, 4)", (1, 2) * 32, (1, 4) * 32, 288, {"it has swapped nibbles or columns": (192,)}),
    Question("256 squares each of 1 to 4", _RISING, _RISING, 7680, cause="it loses or repeats a stage of its pipeline"),
    # In turn, the blocks are scaled by 1 * 1, 2 * 1, 1 * 2 and 2 * 4.
    Question("1,024 scaled ones", (1,) * K, (1,) * K, 3328, cause="it reads a wrong scale layout", scaled=True),
]


def _alike(asked: Question, n: int, block: int) -> tuple[Operand, Operand]:
    def operand(codes: tuple[int, ...], row_scale: Tensor, block_scales: tuple[int, ...]) -> Operand:
        rows = len(row_scale)
        blocks = torch.tensor(block_scales).repeat(rows, K // block // 4)
        if not asked.scaled:
            row_scale, blocks = torch.ones_like(row_scale), torch.ones_like(blocks)
        padded = F.pad(torch.tensor(codes), (0, K - len(codes))).expand(rows, -1)
        return Operand(padded, row_scale, blocks, torch.zeros(rows, RANK))

    a_row, b_row = torch.arange(M), torch.arange(n)
    return operand(asked.a, 0.5 ** (a_row % 13), (1, 2, 1, 2)), operand(asked.b, 2 ** (b_row % 3), (1, 1, 2, 4))


def _unlike(n: int, block: int) -> tuple[Operand, Operand]:
    """Everything differs between rows and between iterations. Each sum has 13 bits at most, which FP8's holds."""
    a_row, b_row, group = torch.arange(M)[:, None], torch.arange(n)[:, None], torch.arange(K) // 64
    quarter, half = torch.arange(0, K, block) // 256, torch.arange(RANK) // 64
    a = 2 ** (a_row % 3) * ((group + a_row // 3) % 3 == 0), 0.5 ** (4 + a_row[:, 0] % 7), 2 ** ((quarter + a_row) % 3)
    b = 1 + (group + b_row) % 5, 2 ** (b_row[:, 0] % 3), 2 ** ((quarter + b_row // 5) % 2)
    return Operand(*a, 1 + (half + a_row) % 5), Operand(*b, (1 + (half + b_row) % 3) / 64, codebooks=2)


def _finished(y: Tensor, epilogue: Epilogue, vector: Tensor) -> Tensor:
    if epilogue is Epilogue.SWIGLU:
        gates, ups = y.unflatten(1, (-1, 2, SWIGLU_GROUP)).unbind(2)
        return (gates * gates.sigmoid() * ups).flatten(1)
    return {Epilogue.STORE: y, Epilogue.ADD_GATED: BEFORE + vector * y, Epilogue.BIASED: y + vector}[epilogue]


def _answers(run: Runner, block: int, ops: Operations, device: torch.device, check: Check) -> list[Answer]:
    n, epilogue, dtype = RAGGED_N if check.ragged else N, check.epilogue, check.dtype or torch.float32
    vector = (1 + torch.arange(n) % 5).float() / 4
    given = vector.to(device, dtype) if epilogue in (Epilogue.ADD_GATED, Epilogue.BIASED) else None

    def result_of(y: Tensor) -> Tensor:
        return _finished(y, epilogue, vector)

    def ask(a: Operand, b: Operand) -> tuple[Tensor, Tensor | None]:
        shape = M, n // 2 if epilogue is Epilogue.SWIGLU else n
        out = torch.full(shape, BEFORE if epilogue is Epilogue.ADD_GATED else torch.nan, dtype=dtype, device=device)
        placed = (x.map(lambda part: part.to(device, torch.float32).contiguous()) for x in (a, b))
        branch = run(ops, *(x.lengthened() if check.long else x for x in placed), out, epilogue, given)
        return out.cpu().float(), branch

    found = []
    for asked in QUESTIONS:
        a, b = _alike(asked, n, block)
        scales = torch.outer(a.row_scale.float(), b.row_scale.float())
        misreadings = {name: [result_of(y * scales) for y in sums] for name, sums in asked.misreadings.items()}
        found.append(Answer(asked.text, ask(a, b)[0], result_of(asked.expected * scales), misreadings, asked.cause))
    a, b = _unlike(n, block)
    (last, branch), y = ask(a, b), a.values() @ b.values().T
    question, cause = "rows that all differ", "it takes one row's or tile's data for another's"
    if branch is None:
        return [*found, Answer(question, last, result_of(y), {}, cause)]
    misreadings = {"it drops the low-rank branch": [result_of(y)]}
    return [*found, Answer(question, last, result_of(y + branch), misreadings, cause, has_one_scale=False)]


def _under_load(run: Runner, block: int, check: Check, rows: int, generator: torch.Generator) -> Callable:
    n = FULL_N + 128 * check.ragged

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


def of_gemm(run: Runner, block: int, has_long_sums: bool = False) -> Probe:
    """`block` codes share a scale."""

    def variant(check: Check, use: Use) -> Check:
        return check._replace(epilogue=use.epilogue, ragged=use.ragged, long=has_long_sums and use.width > LONG_SUM)

    return Probe(partial(_answers, run, block), variant, partial(_under_load, run, block))


def of_expander(run: Runner, block: int) -> Probe:
    return Probe(partial(_answers, run, block), lambda check, use: Check(check.kernel))
