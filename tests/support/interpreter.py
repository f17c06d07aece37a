"""Makes Triton 3.8's interpreter do what a GPU does, in the three places where it does not.

It truncates to bf16 and loses a carry when rounding to FP8; it multiplies bf16 as integers; and it has no
`atomic_add` on a descriptor.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from quickdit.kernels.common import triton_launcher

TYPES = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
TYPES[tl.float8e4nv] = torch.float8_e4m3fn


def convert_float(data, source, target, rounding=None):
    values = torch.frombuffer(bytearray(data.tobytes()), dtype=TYPES[source]).to(TYPES[target])
    return values.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(data.shape)


def widened(handle):
    if not handle.dtype.is_floating():
        return handle
    return TensorHandle(convert_float(handle.data, handle.dtype, tl.float32).view(np.float32), tl.float32)


def create_dot(self, a, b, acc, *_precision):
    # float64 holds the integer sums exactly, and is much faster in numpy.
    product = widened(a).data.astype(np.float64) @ widened(b).data.astype(np.float64)
    return TensorHandle(product.astype(acc.data.dtype) + acc.data, acc.dtype.scalar)


def create_descriptor_reduce(self, kind, descriptor, value, indices):
    assert kind == interpreter._ir.DESCRIPTOR_REDUCE_KIND.ADD
    total = widened(self.create_descriptor_load(descriptor, indices, None, None)).data + widened(value).data
    rounded = convert_float(total, tl.float32, value.dtype).view(value.data.dtype)
    return self.create_descriptor_store(descriptor, TensorHandle(rounded, value.dtype), indices)


def fix():
    triton_launcher.launch = lambda kernel, grid, *positional, **named: kernel[grid](*positional, **named)
    interpreter._convert_float = convert_float
    InterpreterBuilder.create_dot = create_dot
    InterpreterBuilder.create_descriptor_reduce = create_descriptor_reduce
