"""What a block asks of a weight, whatever its format."""

from typing import Protocol

import torch
from torch import Tensor

from ..gemm import Epilogue
from ..operations import Operations


class Linear(Protocol):
    """A bias-free layer [N, K] with its epilogue. A SwiGLU weight is given gate rows first."""

    @property
    def epilogue(self) -> Epilogue: ...

    @property
    def shape(self) -> torch.Size: ...

    @property
    def nbytes(self) -> int: ...

    def to(self, device: torch.device) -> "Linear": ...

    def apply(
        self,
        ops: Operations,
        x: Tensor,
        out: Tensor,
        *,
        modulation: Tensor | None = None,
        eps: float = 0.0,
        gate: Tensor | None = None,
    ) -> None:
        """x [M, K] through the layer into `out`. With `modulation` [K], x is first LayerNorm(x) * (1 + modulation)."""
