"""Qwen-Image-2.1 at full size: error, speed and cold start."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine import load
from ..engine.doctor.clock import median_ms, race_ms
from ..engine.doctor.tables import Row
from ..engine.qwen_image21.benchmark.stock import Stock
from ..engine.qwen_image21.benchmark.workloads import WORKLOADS, Job
from ..engine.qwen_image21.config import Config
from ..engine.qwen_image21.denoiser import Denoiser
from ..engine.qwen_image21.loading import load_denoiser
from ..engine.qwen_image21.model import Model
from ..tests.support.measures import GIB, relative_error
from .measure import empty_kernel_cache, in_fresh_process, with_peak

PEER = "ComfyUI INT8"
PEER_WITH_INT8_ATTENTION = "ComfyUI INT8, INT8 attention"


class Contender(NamedTuple):
    model: Any
    weight_bytes: int


def contenders(config: Config, bf16: dict[str, Tensor], int8: dict[str, Tensor], path: Path) -> dict[str, Contender]:
    """Stock on the weights given, and QuickDiT on the bf16 file at `path`, which it quantizes itself."""
    ours = load_denoiser(path, "int8", "8bit", dtype=torch.bfloat16)
    with_exact_attention = Denoiser(
        config, ours.weights, ours.ops, ours.selection._replace(attention="exact"), ours.dtype
    )
    bf16_bytes, int8_bytes = (sum(tensor.nbytes for tensor in weights.values()) for weights in (bf16, int8))
    return {
        "ComfyUI bf16": Contender(Stock(config, bf16), bf16_bytes),
        PEER: Contender(Stock(config, int8), int8_bytes),
        PEER_WITH_INT8_ATTENTION: Contender(Stock(config, int8, int8_attention=True), int8_bytes),
        "QuickDiT int8, exact attention": Contender(Model(with_exact_attention), ours.weights.nbytes),
        "QuickDiT int8": Contender(Model(ours), ours.weights.nbytes),
    }


def speed(config: Config, field: dict[str, Contender], device: torch.device) -> list[Row]:
    rows = []
    for workload in WORKLOADS:
        job, results = Job(workload, config, device), {}
        for name, (model, weight_bytes) in field.items():
            job.run(model)  # compiles, and builds cuDNN's plans
            results[name] = {
                "peak_gib": (weight_bytes + with_peak(partial(job.run, model))[1]) / GIB,
                "prefill_ms": median_ms(partial(job.prefill, model)),
            }
        step_ms = race_ms({name: partial(job.step, model, job.prefill(model)) for name, (model, _) in field.items()})
        best_peer = min(step_ms[PEER], step_ms[PEER_WITH_INT8_ATTENTION])
        rows += [
            {"workload": workload.name, "contender": name, "step_ms": ms, "speedup": best_peer / ms, **results[name]}
            for name, ms in step_ms.items()
        ]
    return rows


def errors(config: Config, field: dict[str, Contender], path: Path, device: torch.device) -> list[Row]:
    """The relative L2 error of the velocity, against `exact` in fp32."""
    exact, rows = load(path, "exact", dtype=torch.float32), []
    for workload in WORKLOADS:
        job = Job(workload, config, device)
        expected = job.run(exact)
        error = {name: relative_error(job.run(model), expected) for name, (model, _) in field.items()}
        rows += [
            {"workload": workload.name, "contender": name, "error": e, "to_peer": e / error[PEER]}
            for name, e in error.items()
        ]
    return rows


def on_cpu(bf16_path: Path, int8_path: Path) -> list[Row]:
    return [
        {"task": "convert the bf16 file", **in_fresh_process("on_cpu", "convert", bf16_path)},
        {"task": "load the INT8 file for the CPU", **in_fresh_process("on_cpu", "load", int8_path)},
    ]


def cold_starts(bf16_path: Path, int8_path: Path) -> list[Row]:
    cases = [
        ("QuickDiT, bf16 file, empty kernel cache", "quickdit", bf16_path),
        ("QuickDiT, INT8 file, kernels cached", "quickdit", int8_path),
        ("ComfyUI INT8", "stock", int8_path),
    ]
    rows = []
    torch.cuda.empty_cache()
    with empty_kernel_cache() as environment:
        for name, contender, path in cases:
            free = torch.cuda.mem_get_info()[0] / GIB
            result = in_fresh_process("cold_start", contender, path, **environment if contender == "quickdit" else {})
            result["process_vram_gib"] = free - result.pop("free_vram_gib")  # with CUDA's context and libraries
            rows.append({"contender": name, **result})
    return rows
