"""Single kernels of ours beside torch's, at sizes that fit any card."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F

from ...kernels.attention.grouped import quantized_attention
from ...kernels.gemm import Epilogue
from ...kernels.gpu import running_on
from ...kernels.operations import operations_for
from ...kernels.selfcheck import KernelFault, Use, attention_check, fault_of
from ..formats import QUANTIZED
from ..formats.precision import Rows
from ..selection import Choices, checked_selection
from .clock import race_ms, repeat
from .tables import Row

CALLS = 8  # between waits for the GPU
Work = Callable[[], object]


def _linears(device: torch.device, dtype: torch.dtype, tokens: int) -> Iterator[tuple[str, Work]]:
    """Ours include the quantizing of their input."""
    ops, uses = operations_for(device), [Use(Epilogue.STORE, tokens)]
    x, weight = (torch.randn(rows, tokens, device=device, dtype=dtype) for rows in (tokens, 3 * tokens))
    out = x.new_empty(len(x), len(weight))
    yield "torch", partial(torch.mm, x, weight.T, out=out)
    if device.type == "cuda":
        yield "torch's INT8 product alone", partial(torch._int_mm, *((y * 30).to(torch.int8) for y in (x, weight.T)))
    for name, precision in QUANTIZED.items():
        with suppress(KernelFault):  # the self-check's section has it
            if checked_selection(Choices(name, "exact"), None, ops, device, dtype, uses).precision is precision:
                yield name, partial(precision.quantize(weight).arrange(ops, Epilogue.STORE).apply, ops, Rows(x), out)


def _attentions(device: torch.device, dtype: torch.dtype, heads: int, tokens: int) -> Iterator[tuple[str, Work]]:
    q, k, v = torch.randn(3, 1, heads, tokens, 128, device=device, dtype=dtype)
    yield "torch", partial(F.scaled_dot_product_attention, q, k, v)
    if not fault_of(operations_for(device), device, attention_check(dtype)):
        yield "8bit", partial(quantized_attention, q, k, v)


def _seconds(work: Work) -> float:
    work()  # compiles
    return race_ms({"work": partial(repeat, work, CALLS)}, seconds=0.1)["work"] / CALLS / 1e3


def timings(device: torch.device, dtype: torch.dtype) -> list[Row]:
    """On a GPU, the model's q, k and v product at 1024 x 1024, and its attention there and at 2048 x 2048."""
    tokens, heads = (256, 2) if device.type == "cpu" else (4096, 32)
    races = [(f"linear, {tokens} x {tokens} by {3 * tokens}", 6 * tokens**3, _linears(device, dtype, tokens))]
    for n in (tokens, 4 * tokens):
        races.append(
            (f"attention, {heads} heads of {n}", 4 * heads * n * n * 128, _attentions(device, dtype, heads, n))
        )
    rows = []
    with running_on(device):
        for task, count, contenders in races:
            seconds: dict[str, float] = {}
            for name, work in contenders:
                seconds[name] = taken = _seconds(work)
                figures = {"ms": taken * 1e3, "tera_ops": count / taken / 1e12, "speedup": seconds["torch"] / taken}
                rows.append({"task": task, "kernel": name} | {key: round(x, 3) for key, x in figures.items()})
    return rows
