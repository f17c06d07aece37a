"""Questions for the GEMMs, and for the kernels that expand weights for them. Each adds one thing that can go wrong."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.four_bit import RANK
from ..gemm import SWIGLU_GROUP, Epilogue
from ..gpu import LONG_SUM
from .answers import Answer, Check, Operations, Probe, Use
from .operands import Operand, Runner

M, N, RAGGED_N, FULL_N, K = 130, 256, 384, 2048, 1024
BEFORE = 0.5  # what ADD_GATED finds in its output
E2M1, INT4 = "it reads INT4 as E2M1", "it reads E2M1 as INT4"
E8M0 = "it has a wrong scale type: it reads E4M3 as E8M0"
WRONG_LAYOUT, WRONG_LANE = "it reads a wrong scale layout", "it takes its scales from a wrong lane"


class Question(NamedTuple):
    """Every row of a is `a`, and every row of b is `b`, each followed by zeros."""

    text: str
    a: tuple[int, ...]
    b: tuple[int, ...]
    expected: int
    misreadings: Mapping[str, tuple[int, ...]] = {}  # of both operands, or of one
    cause: str | None = None
    row_scales: bool = False  # that differ from row to row
    block_scales: tuple[tuple[int, ...], ...] = ((1,), (1,))  # of a and of b, each repeated along a row
    by_row: bool = False  # block scales differ from row to row instead, and multiply what is expected
    gain: float = 1  # of every row of a, which multiplies that too


_RISING, _ONES = tuple(1 + k // 256 for k in range(K)), (1,) * K
_SEVENS = Question("64 products of 7", (7,) * 64, (7,) * 64, 3136, {E2M1: (2304, 2688)})
QUESTIONS = [
    Question("64 products of 1", (1,) * 64, (1,) * 64, 64, {E2M1: (16, 32)}),
    _SEVENS,
    Question("64 products of 3 and -2", (3,) * 64, (-2,) * 64, -384, {"it drops signs": (384, 2688, 48768)}),
    Question("32 times (1, 2) . (1, 4)", (1, 2) * 32, (1, 4) * 32, 288, {"it has swapped nibbles or columns": (192,)}),
    Question("256 squares each of 1 to 4", _RISING, _RISING, 7680, cause="it loses or repeats a stage of its pipeline"),
    Question("1,024 scaled ones", _ONES, _ONES, 3328, {}, WRONG_LAYOUT, True, ((1, 2, 1, 2), (1, 1, 2, 4))),
]
_BY_BLOCK, _PEAKS = tuple(1 + k // 16 for k in range(64)), ((448,), (448,))
NVFP4_QUESTIONS = [
    # Their byte is 0x7E, which as an exponent is one half. The gain keeps the sum within fp16.
    Question(
        "16 ones under scales of 448",
        _ONES[:16],
        _ONES[:16],
        16 * 448**2,
        {E8M0: (4,), INT4: (64 * 448**2,)},
        block_scales=_PEAKS,
        gain=2**-8,
    ),
    Question("64 products of 6", (6,) * 64, (6,) * 64, 2304),
    Question("64 ones under scales that differ by row", _ONES[:64], _ONES[:64], 64, {}, WRONG_LANE, by_row=True),
    Question(
        "16 each of 1 to 4, scaled by 1 to 8",
        _BY_BLOCK,
        _ONES[:64],
        784,
        {},
        WRONG_LAYOUT,
        False,
        ((1, 2, 2, 4), (1, 1, 2, 2)),
    ),
    *(asked for asked in QUESTIONS if asked is not _SEVENS),
]


def _alike(asked: Question, n: int, block: int) -> tuple[Operand, Operand, Tensor]:
    """With what multiplies each result."""

    def operand(codes: tuple[int, ...], row_scale: Tensor, along: tuple[int, ...], by_row: Tensor) -> Operand:
        rows, padded = len(row_scale), F.pad(torch.tensor(codes), (0, K - len(codes)))
        blocks = torch.tensor(along).repeat(rows, K // block // len(along)) * by_row[:, None]
        return Operand(padded.expand(rows, -1), row_scale**asked.row_scales, blocks, torch.zeros(rows, RANK))

    a_row, b_row = torch.arange(M), torch.arange(n)
    a_by_row, b_by_row = (2 ** (x * asked.by_row) for x in (a_row % 3, b_row % 5 % 3))
    a = operand(asked.a, 0.5 ** (a_row % 13), asked.block_scales[0], a_by_row)
    a = replace(a, row_scale=a.row_scale * asked.gain)
    b = operand(asked.b, 2.0 ** (b_row % 3), asked.block_scales[1], b_by_row)
    return a, b, torch.outer(a.row_scale * a_by_row, b.row_scale * b_by_row).float()


def _unlike(n: int, block: int) -> tuple[Operand, Operand]:
    """Everything differs between rows and between iterations. Each sum has 13 bits at most, which FP8's holds."""
    a_row, b_row, group = torch.arange(M)[:, None], torch.arange(n)[:, None], torch.arange(K) // 64
    quarter, half = torch.arange(0, K, block) // 256, torch.arange(RANK) // 64
    a = 2 ** (a_row % 3) * ((group + a_row // 3) % 3 == 0), 0.5 ** (4 + a_row[:, 0] % 7), 2 ** ((quarter + a_row) % 3)
    codes = torch.tensor([1, 2, 3, -1, 2])  # even doubled, every format has them
    b = codes[(group + b_row) % 5], 2 ** (b_row[:, 0] % 3), 2 ** ((quarter + b_row // 5) % 2)
    return Operand(*a, 1 + (half + a_row) % 5), Operand(*b, 1 + (half + b_row) % 3, codebooks=2)


def _finished(y: Tensor, epilogue: Epilogue, vector: Tensor) -> Tensor:
    if epilogue is Epilogue.SWIGLU:
        gates, ups = y.unflatten(1, (-1, 2, SWIGLU_GROUP)).unbind(2)
        return (gates * gates.sigmoid() * ups).flatten(1)
    return {Epilogue.STORE: y, Epilogue.ADD_GATED: BEFORE + vector * y, Epilogue.BIASED: y + vector}[epilogue]


def _answers(
    run: Runner, block: int, questions: list[Question], ops: Operations, device: torch.device, check: Check
) -> list[Answer]:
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
    for asked in questions:
        a, b, scales = _alike(asked, n, block)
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
        scales = 0.5 ** integers(4, 5, count), integers(1, 2, count, K // block)
        made = Operand(integers(-3, 3, count, K), *scales, integers(-2, 2, count, RANK))
        return made.lengthened() if check.long else made

    a, b, swiglu = operand(rows), operand(n), check.epilogue is Epilogue.SWIGLU
    before = (integers(-8, 8, rows, n // 2 if swiglu else n) / 8).to(check.dtype)
    vector = None if swiglu or check.epilogue is Epilogue.STORE else (integers(1, 5, n) / 4).to(check.dtype)

    def product(ops: Operations) -> Tensor:
        run(ops, a, b, out := before.clone(), check.epilogue, vector)
        return out

    return product


def of_gemm(run: Runner, block: int, has_long_sums: bool = False, questions: list[Question] = QUESTIONS) -> Probe:
    """`block` codes share a scale."""

    def variant(check: Check, use: Use) -> Check:
        return check._replace(epilogue=use.epilogue, ragged=use.ragged, long=has_long_sums and use.width > LONG_SUM)

    return Probe(partial(_answers, run, block, questions), variant, partial(_under_load, run, block))


def of_expander(run: Runner, block: int) -> Probe:
    return Probe(partial(_answers, run, block, QUESTIONS), lambda check, use: Check(check.kernel))
