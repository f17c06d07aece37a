"""INT8 x INT8 matrix products, with what follows them in a block folded into the epilogue."""

from enum import IntEnum

# A SwiGLU weight alternates this many gate rows with as many up rows, so one thread holds both halves of a product.
SWIGLU_RUN = 64


class Epilogue(IntEnum):
    STORE = 0  # out = y
    SWIGLU = 1  # out = silu(y's gate half) * y's up half
    ADD_GATED = 2  # out += vector * y
    BIASED = 3  # out = y + vector
