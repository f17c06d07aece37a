"""The structs of `heads.cuh`, as kernels take them."""

from ctypes import Structure, c_float, c_int, c_longlong, c_void_p

import torch
from torch import Tensor

from ..common.cuda_launcher import address_of, aligned, require_aligned
from . import NormRope


class HeadsArgument(Structure):
    _fields_ = (("start", c_void_p), ("strides", c_longlong * 3), ("heads", c_int))

    def __init__(self, name: str, x: Tensor, like: Tensor) -> None:
        """x [S, H, D] or [S, B, H, D] must have the shape, dtype and device of `like`."""
        require_aligned(name, x)
        if (x.shape, x.dtype) != (like.shape, like.dtype):
            raise ValueError(f"{name} must be {like.dtype} {tuple(like.shape)}, but is {x.dtype} {tuple(x.shape)}")
        strides, size = x.stride(), x.itemsize
        in_bytes = strides[0] * size, strides[1] * size * (x.ndim == 4), strides[-2] * size
        super().__init__(address_of(x, like.device), in_bytes, x.shape[-2])


class NormRopeArgument(Structure):
    _fields_ = (("weight", c_void_p), ("table", c_void_p), ("eps", c_float))

    def __init__(self, norm_rope: NormRope | None, x: Tensor) -> None:
        if norm_rope is not None:
            weight = aligned(norm_rope.weight.view(x.shape[-1]), x.dtype)
            table = aligned(norm_rope.table.reshape(len(x) * x.shape[-1]), torch.float32)
            self._alive = weight, table  # either may be a copy
            super().__init__(address_of(weight, x.device), address_of(table, x.device), norm_rope.eps)
