import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _norm_rope(x: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor, eps: tl.tensor) -> tl.tensor:
    HEADS: tl.constexpr = x.shape[0]
    D: tl.constexpr = x.shape[1]
    x = x.to(tl.float32)
    x = x * tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None] * weight.to(tl.float32)
    even, odd = tl.split(tl.reshape(x, (HEADS, D // 2, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), (HEADS, D))


@triton.jit
def norm_rope_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    rope_ptr: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """One program a token, so that its angles are read once for all heads."""
    row = tl.program_id(0).to(tl.int64)
    head, channel = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, D)[None, :]
    at, real = row * stride + (head * D + channel), head < HEADS
    q, k = tl.load(q_ptr + at, real, 0.0), tl.load(k_ptr + at, real, 0.0)
    cos, sin = tl.split(tl.reshape(tl.load(rope_ptr + row * D + channel), (1, D // 2, 2)))
    tl.store(q_ptr + at, _norm_rope(q, tl.load(q_weight_ptr + channel), cos, sin, eps), real)
    tl.store(k_ptr + at, _norm_rope(k, tl.load(k_weight_ptr + channel), cos, sin, eps), real)


def norm_rope_(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, rope: Tensor, eps: float) -> None:
    rows, heads, head_dim = q.shape
    if q.stride() != k.stride() or q.stride()[1:] != (head_dim, 1) or not rope.is_contiguous():
        raise ValueError(f"q, k and rope need dense rows: got strides {q.stride()}, {k.stride()}, {rope.stride()}")
    norm_rope_kernel[(rows,)](
        q,
        k,
        q_weight,
        k_weight,
        rope,
        stride=q.stride(0),
        eps=eps,
        HEADS=heads,
        PADDED_HEADS=triton.next_power_of_2(heads),
        D=head_dim,
    )
