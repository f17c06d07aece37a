"""Unquantized weights, multiplied by torch."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.gemm import Epilogue
from ...kernels.operations import Operations
from .linear import Linear, Rows


@dataclass(frozen=True)
class DenseLinear(Linear):
    weight: Tensor  # [N, K]

    def apply(self, ops: Operations, rows: Rows, out: Tensor, vector: Tensor | None = None) -> None:
        x, modulation, eps = rows
        if modulation is not None:
            x = F.layer_norm(x, x.shape[1:], 1 + modulation, eps=eps)
        if self.epilogue is Epilogue.SWIGLU:
            gates, ups = F.linear(x, self.weight).chunk(2, dim=1)
            torch.mul(F.silu(gates), ups, out=out)
        elif self.epilogue is Epilogue.ADD_GATED:
            assert vector is not None
            out.addcmul_(F.linear(x, self.weight), vector)
        else:
            torch.mm(x, self.weight.T, out=out)
