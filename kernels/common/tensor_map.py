"""Describes a matrix to Hopper's copy engine."""

import ctypes
from functools import lru_cache

import torch
from torch import Tensor

from . import driver

BOX_ROW_BYTES = 128
MAP_BYTES = 128  # and its alignment
# The driver's enumerations.
DATA_TYPES = {torch.int8: 0, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
SWIZZLE_128B, L2_PROMOTION_128B = 3, 2


def tensor_map(x: Tensor, box_rows: int) -> ctypes.Array:
    """The engine moves x in boxes of that many rows, swizzles them in shared memory, and clips them at x's edges."""
    driver.require_context(x.device)
    return _encoded(x.data_ptr(), x.dtype, *x.shape, x.stride(0) * x.itemsize, box_rows)


@lru_cache(1024)
def _encoded(address: int, dtype: torch.dtype, rows: int, columns: int, row_bytes: int, box_rows: int) -> ctypes.Array:
    room = (ctypes.c_char * (2 * MAP_BYTES))()
    words = (ctypes.c_uint64 * (MAP_BYTES // 8)).from_buffer(room, -ctypes.addressof(room) % MAP_BYTES)
    driver.call(
        "cuTensorMapEncodeTiled",
        words,
        DATA_TYPES[dtype],
        2,  # dimensions, listed from the fastest
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * 2)(columns, rows),
        (ctypes.c_uint64 * 1)(row_bytes),
        (ctypes.c_uint32 * 2)(BOX_ROW_BYTES // dtype.itemsize, box_rows),
        (ctypes.c_uint32 * 2)(1, 1),  # every element
        0,  # not interleaved
        SWIZZLE_128B,
        L2_PROMOTION_128B,
        0,  # zeros past the edges
    )
    # Drivers up to CUDA 13.1 set a flag that makes the engine fault on small tensors. CUTLASS and Triton clear it too.
    if (rows - 1) * row_bytes + columns * dtype.itemsize < 1 << 17 and driver.cuda_version() <= 13010:
        words[1] &= ~(1 << 21)
    return words
