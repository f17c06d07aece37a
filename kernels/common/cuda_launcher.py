"""Launches kernels that are written in CUDA C++, and gives them only pointers that they can read.

A bad pointer would end CUDA's context, and with it every later job of the process.
"""

import ctypes
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import driver, nvrtc

ALIGNMENT = 16  # bytes, of the widest load


class Kernel(NamedTuple):
    source: Path
    name: str
    threads: int
    shared_bytes: int
    definitions: tuple[tuple[str, object], ...]

    def launch(self, device: torch.device, blocks: int, *arguments: object) -> None:
        """A tensor goes as its address, None as a null pointer, an int as an int and a float as a float."""
        if blocks:
            load(self, device).launch([blocks], [_as_ctype(argument, device) for argument in arguments])


@cache
def kernel(source: Path, name: str, threads: int, shared_bytes: int, **definitions: object) -> Kernel:
    """The source gets `THREADS` and each definition as a macro. A dtype is named as in `floats.cuh`."""
    return Kernel(source, name, threads, shared_bytes, (("THREADS", threads), *definitions.items()))


def macros_of(kernel: Kernel) -> dict[str, str]:
    return {
        name: str(int(value) if isinstance(value, int) else value).removeprefix("torch.")
        for name, value in kernel.definitions
    }


@cache
def load(kernel: Kernel, device: torch.device) -> driver.Function:
    major, minor = torch.cuda.get_device_capability(device)
    code = nvrtc.build(kernel.source, macros_of(kernel), 10 * major + minor)
    return driver.Function(code, kernel.name, kernel.threads, kernel.shared_bytes, device)


def address_of(x: Tensor | None, device: torch.device) -> int | None:
    if x is not None and x.device != device:
        raise ValueError(f"a kernel on {device} cannot read a tensor on {x.device}")
    return None if x is None else x.data_ptr()


def _as_ctype(argument: Any, device: torch.device) -> Any:
    if (kind := type(argument)) is int:
        if argument >= 2**31:
            raise ValueError(f"a size of {argument:,} is past the kernels' limit of 2^31")
        return ctypes.c_int(argument)
    if kind is Tensor or argument is None or isinstance(argument, Tensor):  # the last is slow
        return ctypes.c_void_p(address_of(argument, device))
    return ctypes.c_float(argument) if kind is float else argument


def is_aligned(x: Tensor) -> bool:
    """Whether each row is dense, and starts at a multiple of 16 bytes."""
    return not x.data_ptr() % ALIGNMENT and _has_aligned_rows(x.shape, x.stride(), x.itemsize)


@lru_cache(1024)
def _has_aligned_rows(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    steps = (step * itemsize for step, size in zip(strides[:-1], shape, strict=False) if size > 1)
    return strides[-1] == 1 and not any(step % ALIGNMENT for step in steps)


def aligned(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """For an input: itself, or else a copy that the kernels can read."""
    if is_aligned(x) and dtype in (None, x.dtype):
        return x
    return torch.empty(x.shape, dtype=dtype or x.dtype, device=x.device).copy_(x)


def require_aligned(name: str, x: Tensor) -> None:
    if not is_aligned(x):
        raise ValueError(f"each row of {name} must be dense, and start at a multiple of 16 bytes: got {x.stride()}")
