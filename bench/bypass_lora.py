"""A bypass LoRA on every block linear: the step beside stock's, each with the operations of ComfyUI's bypass node."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine.doctor.clock import race_ms
from ..engine.doctor.tables import Row
from ..engine.families import QWEN_IMAGE_21
from ..engine.qwen_image21.benchmark.stock import Stock
from ..engine.qwen_image21.benchmark.workloads import WORKLOADS, Job
from ..engine.qwen_image21.config import Config
from ..engine.qwen_image21.denoiser import Denoiser
from ..engine.qwen_image21.loading import load_denoiser
from ..engine.qwen_image21.model import Model

RANK = 64


class Branches:
    def __init__(self, config: Config, device: torch.device) -> None:
        """On the layers of the file, whose MLP is fused."""
        shapes = {layer: shape for layer, shape in config.layer_shapes().items() if QWEN_IMAGE_21.is_ours(layer)}
        random = partial(torch.randn, device=device, dtype=torch.bfloat16)
        self.factors = {layer: (random(RANK, k) / 100, random(n, RANK) / 100) for layer, (n, k) in shapes.items()}

    def added(self, layer: str, x: Tensor, y: Tensor) -> Tensor:
        down, up = self.factors[layer]
        return y + F.linear(F.linear(x, down), up) * 0.5


class StockWithBranches(Stock):
    branches: Branches

    def _linear(self, layer: str, x: Tensor, swiglu: bool = False) -> Tensor:
        if swiglu:  # the branch needs this input too
            gate, up = x.chunk(2, -1)
            x = F.silu(gate) * up
        return self.branches.added(layer, x, super()._linear(layer, x))


def beside_stock(config: Config, int8: dict[str, Tensor], path: Path, device: torch.device) -> list[Row]:
    branches, plain = Branches(config, device), load_denoiser(path, "int8")
    ours = Denoiser(config, plain.weights, plain.ops, plain.selection, plain.dtype)

    def call(layer: str, x: Tensor) -> Tensor:
        return branches.added(layer, x, ours.layers.own_result(ours.ops, layer, x))

    ours.layers.calls = {layer: partial(call, layer) for layer in branches.factors}
    peers = StockWithBranches(config, int8), StockWithBranches(config, int8, int8_attention=True)
    for peer in peers:
        peer.branches = branches
    field: dict[str, Any] = {
        "ComfyUI INT8": peers[0],
        "ComfyUI INT8, INT8 attention": peers[1],
        "QuickDiT int8": Model(ours),
    }
    rows = []
    for job in (Job(workload, config, device) for workload in WORKLOADS[:2]):
        steps = {name: partial(job.step, model, job.prefill(model)) for name, model in field.items()}
        step_ms = race_ms(steps)
        best_peer = min(ms for name, ms in step_ms.items() if "ComfyUI" in name)
        rows += [
            {"workload": job.name, "contender": x, "step_ms": ms, "speedup": best_peer / ms}
            for x, ms in step_ms.items()
        ]
    return rows
