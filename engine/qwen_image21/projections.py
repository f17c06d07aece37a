"""q, k and v on their way from the GEMM to attention."""

from typing import NamedTuple

from torch import Tensor

from ...kernels.operations import Operations
from ...kernels.rope import NormRope


class Projections(NamedTuple):
    """Each [S, H, D]. 8-bit attention gives q and k their norm and RoPE as it quantizes them, which saves a pass."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_rope: NormRope | None = None  # None if q has had it
    k_rope: NormRope | None = None

    def of_rows(self, rows: slice) -> "Projections":
        q_rope, k_rope = (rope and rope._replace(table=rope.table[rows]) for rope in (self.q_rope, self.k_rope))
        return Projections(self.q[rows], self.k[rows], self.v[rows], q_rope, k_rope)

    def as_floats_(self, ops: Operations) -> tuple[Tensor, Tensor, Tensor]:
        """For any other attention. It changes q and k in place, so call it once."""
        for x, rope in ((self.q, self.q_rope), (self.k, self.k_rope)):
            if rope and len(x):
                ops.norm_rope_(x, rope)
        return self.q, self.k, self.v
