"""What a block asks of a weight, whatever its format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...kernels.common.tensors import Tensors
from ...kernels.gemm import Epilogue
from ...kernels.operations import Operations


class Rows(NamedTuple):
    """A layer's input: x or, with a modulation, LayerNorm(x) * (1 + modulation)."""

    x: Tensor  # [M, K]
    modulation: Tensor | None = None  # [K]
    eps: float = 0.0


@dataclass(frozen=True)
class Linear(Tensors, ABC):
    """A weight [N, K] as the kernels read it, with its epilogue."""

    epilogue: Epilogue

    @abstractmethod
    def apply(self, ops: Operations, rows: Rows, out: Tensor, vector: Tensor | None = None) -> None:
        """`vector` [N] is the epilogue's gate or bias."""
