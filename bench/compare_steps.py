"""`scripts/compare.py FILE`: a step's time and error, beside `exact` and ComfyUI's own INT8 operations."""

import gc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine.doctor.clock import median_ms, race_ms
from ..engine.doctor.findings import machine
from ..engine.doctor.tables import Row, markdown
from ..engine.families import QWEN_IMAGE_21, open_model_file
from ..engine.files.layer_reader import LayerReader
from ..engine.files.model_files import ModelFiles, find_files
from ..engine.qwen_image21.benchmark.stock import Stock, has_int8_attention
from ..engine.qwen_image21.benchmark.workloads import WORKLOADS, Job, Workload
from ..engine.qwen_image21.config import Config, check_quantizable, read_config
from ..engine.qwen_image21.loading import load_denoiser
from ..engine.qwen_image21.model import Model, Prefix
from ..kernels.gpu import available_bytes, resolve_device
from ..tests.support.measures import GIB, relative_error, vram_cap
from ..tests.support.random_weights import quantized_by_kitchen
from .backends import require_both_sides_kernels
from .measure import fault_in_words, streamed_bytes
from .qwen import PEER, PEER_WITH_INT8_ATTENTION

# Such as a failed self-check, or a lack of VRAM or RAM. They cost their own rows, and not the whole table.
FAULTS = (RuntimeError, FloatingPointError)
Opener = Callable[[], "Stock | _Ours"]


class Outcome(NamedTuple):
    note: str
    velocity: Tensor | None = None
    prefill_ms: float | None = None
    step_ms: float | None = None


def stock_weights(files: ModelFiles, config: Config, device: torch.device) -> dict[str, Tensor]:
    """Quantized by comfy-kitchen, a layer at a time. An INT8 file gets its own codes back."""
    weights: dict[str, Tensor] = {}
    with open_model_file(files) as checkpoint:
        reader = LayerReader(checkpoint, config.sources(), {}, device)
        for layer in config.sources():
            dtype = torch.float32 if QWEN_IMAGE_21.is_ours(layer) else torch.bfloat16
            weights |= quantized_by_kitchen({f"{layer}.weight": reader.floats(layer, dtype)})
    return weights


class _Ours(Model):
    def __init__(self, files: ModelFiles, precision: str, device: torch.device) -> None:
        super().__init__(load_denoiser(files.weights[0], precision, device=device, dtype=torch.bfloat16))
        self._asked_for = precision

    def note(self, prefix: Prefix) -> str:
        """What its name in the table would hide."""
        precision, notes = self._denoiser.selection.precision.NAME, []
        if precision != self._asked_for:
            notes.append(f"ran as {precision}")
        if streamed := streamed_bytes(prefix):
            notes.append(f"{streamed / GIB:.1f} GiB streamed from RAM")
        return "; ".join(notes)


def _openers(files: ModelFiles, config: Config, precisions: Sequence[str], device: torch.device) -> dict[str, Opener]:
    def stock(int8_attention: bool) -> Stock:
        return Stock(config, stock_weights(files, config, device), int8_attention)

    openers: dict[str, Opener] = {"exact": partial(_Ours, files, "exact", device), PEER: partial(stock, False)}
    if has_int8_attention(device):  # the faster of the two on some cards
        openers[PEER_WITH_INT8_ATTENTION] = partial(stock, True)
    return openers | {precision: partial(_Ours, files, precision, device) for precision in precisions}


def _outcome(model: Stock | _Ours, job: Job) -> Outcome:
    try:
        velocity, prefill_ms = job.run(model).cpu(), median_ms(partial(job.prefill, model))
        (step_ms,) = race_ms({"step": partial(job.step, model, prefix := job.prefill(model))}).values()
    except FAULTS as error:
        return Outcome(fault_in_words(error))
    return Outcome(model.note(prefix) if isinstance(model, _Ours) else "", velocity, prefill_ms, step_ms)


def _outcomes(opener: Opener, jobs: Sequence[Job]) -> list[Outcome]:
    """The model lives only this long, since a small card holds one at a time."""
    try:
        model = opener()
    except FAULTS as error:
        return [Outcome(fault_in_words(error))] * len(jobs)
    return [_outcome(model, job) for job in jobs]


def _rows(workload: str, outcomes: dict[str, Outcome]) -> Iterator[Row]:
    """The speed-up is over the faster form of stock."""
    peers = [outcomes[name].step_ms for name in (PEER, PEER_WITH_INT8_ATTENTION) if name in outcomes]
    stock_ms, expected = min(filter(None, peers), default=None), outcomes["exact"].velocity
    for name, (note, velocity, prefill_ms, step_ms) in outcomes.items():
        yield {
            "workload": workload,
            "contender": name,
            "prefill_ms": prefill_ms or "",
            "step_ms": step_ms or "",
            "speedup": stock_ms / step_ms if stock_ms and step_ms else "",
            "error": "" if velocity is None or expected is None else relative_error(velocity, expected),
            "note": note,
        }


def compare(
    files: ModelFiles, config: Config, precisions: Sequence[str], workloads: Sequence[Workload], device: torch.device
) -> list[Row]:
    jobs, outcomes = [Job(workload, config, device) for workload in workloads], {}
    for name, opener in _openers(files, config, precisions, device).items():
        print(f"Measuring {name}", flush=True)
        outcomes[name] = _outcomes(opener, jobs)
        gc.collect()
        torch.cuda.empty_cache()
    return [
        row
        for index, workload in enumerate(workloads)
        for row in _rows(workload.name, {name: its[index] for name, its in outcomes.items()})
    ]


def compare_steps(path: Path, precisions: Sequence[str]) -> None:
    with open_model_file(files := find_files(path)) as checkpoint:
        check_quantizable(checkpoint, config := read_config(checkpoint))
    require_both_sides_kernels(device := resolve_device(None))
    # Past its VRAM, Windows' driver would go on in RAM, and a crawling peer would look like our speed-up.
    with vram_cap(available_bytes(device) / GIB), torch.inference_mode():
        rows = compare(files, config, precisions, WORKLOADS, device)
    print(f"\n{markdown([{'file': files.name, **machine(device)}])}\n\n{markdown(rows)}")
