"""Triton helpers that several kernels share."""

import triton
import triton.language as tl


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """|x| as int32. A maximum of these keeps a NaN, which a float maximum would drop and so hide."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    """An int32 whose low 16 bits are the nearest integer. Adding 1.5 * 2^23 spares the slow conversion unit."""
    return (x + 12582912.0).to(tl.int32, bitcast=True)
