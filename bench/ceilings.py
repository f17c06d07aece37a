"""Where an `int8` pass spends its time, and each kernel's rate as a share of a ceiling measured in the same run."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine.doctor.clock import race_ms, repeat
from ..engine.doctor.tables import Row
from ..engine.qwen_image21.attention import Attending
from ..engine.qwen_image21.benchmark.workloads import Job, Workload
from ..engine.qwen_image21.config import HEAD_DIM, Config
from ..engine.qwen_image21.denoiser import Denoiser
from ..engine.qwen_image21.loading import load_denoiser
from ..engine.qwen_image21.model import Model
from ..kernels.attention.segments import KeySegment
from ..kernels.gemm import Epilogue
from ..kernels.operations import Operations

GEMM, ATTENTION, EXACT_ATTENTION, COPY = "INT8 GEMM", "8-bit attention", "torch's attention", "copy"
CALLS = 8  # of a ceiling's work, between waits for the GPU


class Work(NamedTuple):
    """What one call must do, in operations or, against the copy, in bytes read and written."""

    kernel: str
    ceiling: str
    amount: int


# Each takes an operation's result, then its arguments.
def _int8_gemm(_: None, a: Tensor, _scale: Tensor, b: Tensor, *_rest: Any) -> Work:
    return Work(f"int8_gemm, {b.shape[1]} to {len(b)}", GEMM, 2 * len(a) * b.numel())


def _rotate_quantize(result: tuple[Tensor, ...], x: Tensor, modulation: Tensor | None, *_rest: Any) -> Work:
    name = f"rotate_quantize, {x.shape[1]}" + ", with the norm" * (modulation is not None)
    return Work(name, COPY, sum(tensor.nbytes for tensor in (x, *result)))


def _norm_rope(_: None, x: Tensor, *_rest: Any) -> Work:
    return Work("norm_rope_", COPY, 2 * x.nbytes)


def _quantize_keys(segment: KeySegment, k: Tensor, v: Tensor, *_rest: Any) -> Work:
    return Work("quantize_keys", COPY, sum(tensor.nbytes for tensor in (k, v, *segment)))


def _attend(_: None, q: Tensor, prefix: KeySegment | None, target: KeySegment, *_rest: Any) -> Work:
    return Work("attend", ATTENTION, 4 * q.numel() * (target.length + (prefix.length if prefix else 0)))


def _sdpa(out: Tensor, _block: int, _q: Tensor, k: Tensor, *_rest: Any) -> Work:
    return Work("exact attention", EXACT_ATTENTION, 4 * out.numel() * len(k))


WORK_OF: dict[str, Callable[..., Work]] = {
    "int8_gemm": _int8_gemm,
    "rotate_quantize": _rotate_quantize,
    "norm_rope_": _norm_rope,
    "quantize_keys": _quantize_keys,
    "attend": _attend,
}


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


Call = tuple[Work, torch.cuda.Event, torch.cuda.Event]


class Pass(NamedTuple):
    calls: list[Call]
    start: torch.cuda.Event
    stop: torch.cuda.Event

    def ms_in(self, kernel: str) -> float:
        return sum(start.elapsed_time(stop) for work, start, stop in self.calls if work.kernel == kernel)


class Meter:
    """Times calls where they run, inside a pass: alone, a kernel has another clock and a warmer cache."""

    def __init__(self, denoiser: Denoiser) -> None:
        self._calls: list[Call] = []
        self._passes: list[Pass] = []
        timed: dict[str, Any] = {name: self._timed(getattr(denoiser.ops, name), work) for name, work in WORK_OF.items()}
        ops = replace(denoiser.ops, **timed)
        self.model = Model(Denoiser(denoiser.config, denoiser.weights, ops, denoiser.selection, denoiser.dtype))
        self.model._attending = Attending("8bit", self._timed(self.model._attending.sdpa, _sdpa))

    def _timed(self, operation: Callable[..., Any], work_of: Callable[..., Work]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start, result, stop = _mark(), operation(*arguments), _mark()
            self._calls.append((work_of(result, *arguments), start, stop))
            return result

        return call

    def run(self, one_pass: Callable[[Model], object]) -> None:
        self._calls.clear()
        start, _, stop = _mark(), one_pass(self.model), _mark()
        self._passes.append(Pass(self._calls.copy(), start, stop))

    def rows(self, ceilings: dict[str, float]) -> list[Row]:
        """Medians over the later half of the passes since the last call, which must be alike and have finished.

        The kernel furthest from its ceiling, in ms, comes first.
        """
        passes, self._passes = self._passes[len(self._passes) // 2 :], []
        works: dict[str, list[Work]] = defaultdict(list)
        for work, _, _ in passes[0].calls:
            works[work.kernel].append(work)
        rows: list[Row] = []
        for kernel, listed in works.items():
            ms, ceiling = median(one.ms_in(kernel) for one in passes), listed[0].ceiling
            floor_ms = sum(work.amount for work in listed) / ceilings[ceiling] * 1e3
            figures = {"ms": ms, "ceiling": ceiling, "share": floor_ms / ms, "ms_over": ms - floor_ms}
            rows.append({"kernel": kernel, "calls": len(listed), **figures})
        whole_ms = median(one.start.elapsed_time(one.stop) for one in passes)
        return [
            *sorted(rows, key=lambda row: -row["ms_over"]),
            _without_ceiling("all else", whole_ms - sum(row["ms"] for row in rows)),
            _without_ceiling("the whole pass", whole_ms),
        ]


def _without_ceiling(name: str, ms: float) -> Row:
    return {"kernel": name, "calls": "", "ms": ms, "ceiling": "", "share": "", "ms_over": ""}


def measure_ceilings(ops: Operations, device: torch.device, side: int) -> dict[str, float]:
    """Operations or bytes a second, each kind of work at a size where its edges and epilogue hardly count."""
    x = torch.randn(2, side, side, device=device, dtype=torch.bfloat16)
    a, b = (ops.rotate_quantize(half, None, 0.0) for half in x)
    copy = torch.empty_like(x)
    q, k, v = torch.randn(3, 2 * side, side // 256, HEAD_DIM, device=device, dtype=torch.bfloat16)
    keys, attention = ops.quantize_keys(k, v), 4 * q.numel() * len(k)
    works: dict[str, tuple[int, Callable[[], object]]] = {
        GEMM: (2 * side**3, partial(ops.int8_gemm, *a, *b, copy[0], Epilogue.STORE)),
        ATTENTION: (attention, partial(ops.attend, q, None, keys, q.clone())),
        EXACT_ATTENTION: (
            attention,
            partial(F.scaled_dot_product_attention, *(y[None].transpose(1, 2) for y in (q, k, v))),
        ),
        COPY: (2 * x.nbytes, partial(copy.copy_, x)),
    }
    if ops.tuning.has_fp8:  # no kernel is held to it, but it shows slack in our own main loop
        (left, right), one = x.to(torch.float8_e4m3fn), torch.ones((), device=device)
        product = partial(torch._scaled_mm, left, right.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        works["torch's FP8 GEMM"] = 2 * side**3, product
    for _, work in works.values():
        work()  # compiles
    ms = race_ms({name: partial(repeat, work, CALLS) for name, (_, work) in works.items()}, seconds=0.5)
    return {name: CALLS * amount / ms[name] * 1e3 for name, (amount, _) in works.items()}


def _passes(job: Job, workload: Workload, models: Sequence[Model]) -> dict[str, Callable[[Model], object]]:
    """A prefill of text alone is left out: it waits for Python, not for its kernels."""
    prefixes = {model: job.prefill(model) for model in models}
    step: dict[str, Callable[[Model], object]] = {"step": lambda model: job.step(model, prefixes[model])}
    return {**step, "prefill": job.prefill} if workload.references else step


def shares_of_ceilings(
    config: Config, path: Path, workloads: Sequence[Workload], device: torch.device, side: int = 8192
) -> Iterator[tuple[str, list[Row]]]:
    denoiser = load_denoiser(path, "int8", "8bit", device, torch.bfloat16)
    ceilings = measure_ceilings(denoiser.ops, device, side)
    yield "ceilings", [{"ceiling": name, "tera_a_second": rate / 1e12} for name, rate in ceilings.items()]
    model, meter, rows = Model(denoiser), Meter(denoiser), []
    for workload in workloads:
        for name, one_pass in _passes(Job(workload, config, device), workload, (model, meter.model)).items():
            one_pass(model)  # compiles
            ms = race_ms({"plain": partial(one_pass, model), "metered": partial(meter.run, one_pass)}, seconds=0.75)
            kernels = [*meter.rows(ceilings), _without_ceiling("the whole pass, without timers", ms["plain"])]
            rows += [{"workload": workload.name, "pass": name, **row} for row in kernels]
    yield "shares of the ceilings", rows
