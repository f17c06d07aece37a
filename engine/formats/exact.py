"""`exact`: unquantized weights, multiplied by torch."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.gemm import Epilogue, Vector
from ...kernels.gpu import Tuning
from ...kernels.operations import Operations
from .precision import Linear, Rows, Weight


@dataclass(frozen=True)
class DenseLinear(Linear):
    weight: Tensor  # [N, K]

    def apply(self, ops: Operations, rows: Rows, out: Tensor, vector: Vector = None) -> None:
        x = rows.in_torch()
        if self.epilogue is Epilogue.SWIGLU:
            gates, ups = F.linear(x, self.weight).chunk(2, dim=1)
            torch.mul(F.silu(gates), ups, out=out)
        elif self.epilogue is Epilogue.ADD_GATED:
            assert vector is not None
            out.addcmul_(F.linear(x, self.weight), vector)
        else:
            torch.mm(x, self.weight.T, out=out)

    def product(self, ops: Operations, x: Tensor, n: int) -> Tensor:
        return F.linear(x, self.weight)


@dataclass(frozen=True)
class FloatWeight(Weight):
    NAME, TOOLTIP = "exact", "does not quantize, and needs twice the memory of int8."
    BITS, QUANTIZES, HIDDEN_COPIES = 16, False, 5

    values: Tensor  # [N, K]

    @classmethod
    def quantize(cls, weight: Tensor, dither: torch.Generator | None = None) -> "FloatWeight":
        return cls(weight)

    def dequantize(self) -> Tensor:
        return self.values.float()

    def arrange(self, ops: Operations, epilogue: Epilogue) -> Linear:
        return DenseLinear(epilogue, self.values)

    @staticmethod
    def arranged_bytes(n: int, k: int, tuning: Tuning, dtype: torch.dtype) -> int:
        return n * k * dtype.itemsize

    @staticmethod
    def kernels(tuning: Tuning) -> tuple[str, ...]:
        return ()
