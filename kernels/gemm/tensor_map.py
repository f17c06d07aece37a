"""Describes a matrix to Hopper's copy engine."""

import ctypes
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from ..nvrtc import checked

BOX_ROW_BYTES = 128
MAP_BYTES = 128  # and its alignment


def tensor_map(x: Tensor, box_rows: int) -> ctypes.Array:
    """The engine moves x in boxes of that many rows, swizzles them in shared memory, and clips them at x's edges."""
    return _encoded(x.data_ptr(), x.dtype, *x.shape, x.stride(0) * x.itemsize, box_rows)


@lru_cache(1024)
def _encoded(address: int, dtype: torch.dtype, rows: int, columns: int, row_bytes: int, box_rows: int) -> ctypes.Array:
    from cuda.bindings import driver

    if (address | row_bytes) % 16:
        raise ValueError(f"each row must start at a multiple of 16 bytes: got {address:#x}, then every {row_bytes}")
    kind = "UINT8" if dtype == torch.int8 else str(dtype).removeprefix("torch.").upper()
    room = (ctypes.c_char * (2 * MAP_BYTES))()
    words = (ctypes.c_uint64 * (MAP_BYTES // 8)).from_buffer(room, -ctypes.addressof(room) % MAP_BYTES)
    status = _encode_tiled()(
        words,
        int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}")),
        2,  # dimensions, listed from the fastest
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * 2)(columns, rows),
        (ctypes.c_uint64 * 1)(row_bytes),
        (ctypes.c_uint32 * 2)(BOX_ROW_BYTES // dtype.itemsize, box_rows),
        (ctypes.c_uint32 * 2)(1, 1),  # every element
        0,  # not interleaved
        int(driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        0,  # zeros past the edges
    )
    # Drivers up to CUDA 13.1 set a flag that makes the engine fault on small tensors. CUTLASS and Triton clear it too.
    if (rows - 1) * row_bytes + columns * dtype.itemsize < 1 << 17 and checked(driver.cuDriverGetVersion()) <= 13010:
        words[1] &= ~(1 << 21)
    return checked((driver.CUresult(status), words))


@cache
def _encode_tiled() -> Any:
    """The C function itself: cuda-python keeps its result in an object that is not aligned as the driver asks."""
    from cuda.bindings import driver

    address = checked(driver.cuGetProcAddress(b"cuTensorMapEncodeTiled", 12000, 0)[:2])
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))
