"""What the loader asks of a quantized format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from ...kernels.common.tensors import Tensors
from ...kernels.gemm import Epilogue
from ...kernels.gpu import Tuning
from ...kernels.operations import Operations
from .linear import Linear, Rows

Format = TypeVar("Format", bound="Quantized")
ByRows = TypeVar("ByRows", bound="QuantizedByRows")


def row_chunks(shape: Sequence[int], device: torch.device) -> list[slice]:
    """The rows to widen to fp32 at a time: what fits a CPU's cache, or keeps a GPU busy."""
    rows = max(1, (1 << 19 if device.type == "cpu" else 1 << 23) // math.prod(shape[1:]))
    return [slice(start, min(start + rows, shape[0])) for start in range(0, shape[0], rows)]


def noise_like(x: Tensor, dither: torch.Generator) -> Tensor:
    return torch.rand(x.shape, generator=dither, dtype=torch.float32, device=dither.device).to(x.device)


def is_near(edited: Tensor, before: Tensor) -> bool:
    """Whether every row is within about a 4-bit step. The old grid then serves: a new one would round it all again."""
    return bool(((edited - before).norm(dim=1) <= 0.2 * before.norm(dim=1)).all())


@dataclass(frozen=True)
class Quantized(Tensors, ABC):
    """A weight [N, K], or some of its rows, with the numbers and in the order that a file has."""

    NEEDS_TRITON: ClassVar[bool] = True

    @classmethod
    @abstractmethod
    def quantize(cls: type[Format], weight: Tensor, dither: torch.Generator | None = None) -> Format:
        """To the nearest code or, with `dither`, up or down at random so that each is right on average."""

    @classmethod
    def stack(cls: type[Format], chunks: Iterable[Format]) -> Format:
        return cls(*map(torch.cat, zip(*chunks, strict=True)))

    def edited(self: Format, weight: Tensor, dither: torch.Generator) -> Format:
        """`weight`, which is this one with a LoRA merged in. Rounding to nearest would erase a small change."""
        return self.quantize(weight, dither)

    def multiply(self, ops: Operations, x: Tensor, out: Tensor, bias: Tensor | None) -> None:
        """For a weight that stays as it is between uses."""
        self.arrange(ops, Epilogue.STORE if bias is None else Epilogue.BIASED).apply(ops, Rows(x), out, bias)

    def magnitudes(self) -> list[Tensor]:
        """Far fewer numbers than `dequantize` gives, among which any NaN or infinity of the weight shows."""
        return [part for part in self if part.is_floating_point()]

    @abstractmethod
    def dequantize(self) -> Tensor:
        """fp32 [N, K], with any rotation undone."""

    @abstractmethod
    def arrange(self, ops: Operations, epilogue: Epilogue) -> Linear:
        """A SwiGLU weight has its gate rows first."""

    @staticmethod
    @abstractmethod
    def arranged_bytes(n: int, k: int, tuning: Tuning) -> int: ...

    @staticmethod
    @abstractmethod
    def kernels(tuning: Tuning) -> tuple[str, ...]:
        """Those that multiply by it, in order, under the self-check's names."""


@dataclass(frozen=True)
class QuantizedByRows(Quantized):
    """Each row is quantized alone, so a float weight never has to be whole in memory."""

    @classmethod
    def quantize(cls: type[ByRows], weight: Tensor, dither: torch.Generator | None = None) -> ByRows:
        chunks = row_chunks(weight.shape, weight.device)
        return cls.stack(cls.quantize_chunk(weight[rows].float(), dither) for rows in chunks)

    @classmethod
    @abstractmethod
    def quantize_chunk(cls: type[ByRows], chunk: Tensor, dither: torch.Generator | None = None) -> ByRows: ...
