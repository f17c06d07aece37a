"""The layers under their names in a file, so that other code can call one, or have its own function called for one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.gemm import Epilogue, Vector
from ...kernels.gpu import running_on
from ...kernels.operations import Operations
from ..formats.precision import Linear, Rows
from ..memory.offloading import OffloadedBlocks
from .block import BlockWeights
from .config import EPS, Config
from .memory import part_of
from .outer_layers import LAYER_OF_FIELD, OuterLayers

Call = Callable[[Tensor], Tensor]  # [1, ..., K] -> [1, ..., N]
# The layers that make up each product of a block, side by side.
PRODUCTS = {
    "qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "out": ("attn.to_out.0",),
    "gate_up": ("img_mlp.gate_layer", "img_mlp.proj"),
    "down": ("img_mlp.out",),
}
FUSED_MLP, HEAD_NORMS = "img_mlp.gate_up", {"attn.norm_q": "q_norm", "attn.norm_k": "k_norm"}
_FIELD_OF_LAYER = {layer: field for field, layer in LAYER_OF_FIELD.items()}


@dataclass(frozen=True)
class CalledLinear(Linear):
    """A product that goes through functions, with its epilogue in torch."""

    results_of: Callable[[Operations, Tensor], Sequence[Tensor]]  # x [M, K] -> that of each of its layers

    def apply(self, ops: Operations, rows: Rows, out: Tensor, vector: Vector = None) -> None:
        results = self.results_of(ops, rows.in_torch())
        if self.epilogue is Epilogue.SWIGLU:
            torch.mul(F.silu(results[0]), results[1], out=out)
        elif self.epilogue is Epilogue.ADD_GATED:
            assert vector is not None
            out.addcmul_(results[0], vector)
        else:
            torch.cat(list(results), 1, out=out)


class _SharedProduct:
    """Layers that are one product compute it once, if each is called once on the same unchanged input."""

    def __init__(self, ops: Operations, x: Tensor) -> None:
        self.ops, self.x, self._version, self._unused = ops, x, x._version, dict[str, Tensor]()

    def result(self, layer: str, x: Tensor, compute: Callable[[], dict[str, Tensor]]) -> Tensor:
        if x is not self.x or x._version != self._version:
            return compute()[layer]
        if layer not in self._unused:
            self._unused = compute()
        return self._unused.pop(layer)


class NamedLayers:
    def __init__(self, config: Config, weights: OffloadedBlocks) -> None:
        self._config, self._weights, self._shapes = config, weights, config.fused(False).layer_shapes()
        self.calls: Mapping[str, Call] = {}  # by layer. A pass gives these that layer's input, and goes on with theirs
        self._in_use: dict[int, Any] = {}  # the part that a pass is in, which may have streamed from RAM
        self._shared: _SharedProduct | None = None

    def _part(self, index: int) -> Any:
        return self._in_use.get(index) or self._weights.fetch(index)

    def own_result(self, ops: Operations, layer: str, x: Tensor) -> Tensor:
        """x [..., K] -> [..., N], in the dtype of the weights. It ignores `calls`, but for the fused MLP's halves."""
        with running_on(self._weights.device):
            if not part_of(layer):
                return self._part(0).own_result(_FIELD_OF_LAYER[layer], x)
            block, name = _split(layer)
            if name == FUSED_MLP:
                return torch.cat(self._results(ops, block, PRODUCTS["gate_up"], x), -1)
            weights: BlockWeights = self._part(part_of(layer))
            if name in HEAD_NORMS:
                return F.rms_norm(x, x.shape[-1:], getattr(weights, HEAD_NORMS[name]).to(x.dtype), EPS)
            field, names = next(item for item in PRODUCTS.items() if name in item[1])
            (n, k), shared = self._shapes[layer], self._shared

            def compute() -> dict[str, Tensor]:
                rows = x.to(weights.q_norm).reshape(-1, k).contiguous()
                y = getattr(weights, field).product(shared.ops if shared else ops, rows, n * len(names))
                results = y.view(*x.shape[:-1], len(names), n).unbind(-2)
                return {f"{block}.{each}": result for each, result in zip(names, results, strict=True)}

            return shared.result(layer, x, compute) if shared else compute()[layer]

    def _results(self, ops: Operations, block: str, names: Sequence[str], x: Tensor) -> list[Tensor]:
        layers = [f"{block}.{name}" for name in names]
        return [self.calls[layer](x) if layer in self.calls else self.own_result(ops, layer, x) for layer in layers]

    def _called(self, block: str, field: str, linear: Linear) -> Linear:
        names, whole = PRODUCTS[field], self.calls.get(f"{block}.{FUSED_MLP}") if field == "gate_up" else None

        def results_of(ops: Operations, rows: Tensor) -> list[Tensor]:
            with torch.inference_mode(False):  # or nothing would count its changes
                x = torch.empty(0, dtype=rows.dtype, device=rows.device)
            x.set_(rows.untyped_storage(), rows.storage_offset(), (1, *rows.shape), (rows.numel(), *rows.stride()))
            self._shared = _SharedProduct(ops, x)
            try:
                return [y[0] for y in (whole(x).chunk(2, -1) if whole else self._results(ops, block, names, x))]
            finally:
                self._shared = None

        is_called = whole or any(f"{block}.{name}" in self.calls for name in names)
        return CalledLinear(linear.epilogue, results_of) if is_called else linear

    def outer(self) -> OuterLayers:
        calls = {field: self.calls[layer] for field, layer in LAYER_OF_FIELD.items() if layer in self.calls}
        return replace(self._weights.fetch(0), calls=calls)

    @contextmanager
    def blocks(self) -> Iterator[Iterator[BlockWeights]]:
        """Each holds until the next is asked for."""

        def with_calls(index: int, weights: BlockWeights) -> BlockWeights:
            self._in_use, block = {1 + index: weights}, f"transformer_blocks.{index}"
            if not self.calls:
                return weights
            called: dict[str, Any] = {field: self._called(block, field, getattr(weights, field)) for field in PRODUCTS}
            return replace(weights, **called)

        try:
            with self._weights.in_order(1) as blocks:
                yield map(with_calls, range(self._config.blocks), blocks)
        finally:
            self._in_use = {}


def _split(layer: str) -> tuple[str, str]:
    """Its block's name, and its own within that."""
    blocks, index, name = layer.split(".", 2)
    return f"{blocks}.{index}", name
