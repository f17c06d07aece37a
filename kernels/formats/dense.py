"""Unquantized weights, multiplied by torch."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gemm import Epilogue
from ..operations import Operations


@dataclass(frozen=True)
class DenseLinear:
    weight: Tensor  # [N, K]
    epilogue: Epilogue

    @property
    def shape(self) -> torch.Size:
        return self.weight.shape

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def to(self, device: torch.device) -> "DenseLinear":
        return replace(self, weight=self.weight.to(device))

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
        if modulation is not None:
            x = F.layer_norm(x, x.shape[1:], 1 + modulation, eps=eps)
        if self.epilogue is Epilogue.SWIGLU:
            gates, ups = F.linear(x, self.weight).chunk(2, dim=1)
            torch.mul(F.silu(gates), ups, out=out)
        elif self.epilogue is Epilogue.ADD_GATED:
            assert gate is not None
            out.addcmul_(F.linear(x, self.weight), gate)
        else:
            torch.mm(x, self.weight.T, out=out)
