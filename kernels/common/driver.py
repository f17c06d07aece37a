"""NVIDIA's driver, through ctypes. cuda-python would have to match both the driver and torch's CUDA."""

import ctypes
import struct
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # a CUfunction_attribute
ERROR_OUT_OF_MEMORY = 2


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def call(function: str, *arguments: object) -> None:
    """A Python int goes as a C int, so pass any other number or address as a ctypes value."""
    if status := getattr(_library(), function)(*arguments):
        _library().cuGetErrorName(status, ctypes.byref(name := ctypes.c_char_p()))
        kind = torch.OutOfMemoryError if status == ERROR_OUT_OF_MEMORY else RuntimeError
        raise kind(f"{function} gave {(name.value or b'an unknown error').decode()}")


def cuda_version() -> int:
    """The newest CUDA that the driver supports, as 13010 for 13.1."""
    call("cuDriverGetVersion", ctypes.byref(version := ctypes.c_int()))
    return version.value


def require_context(device: torch.device) -> None:
    """torch gives a thread its context only when it first calls CUDA there, which cached memory can put off."""
    call("cuCtxGetCurrent", ctypes.byref(context := ctypes.c_void_p()))
    if not context:
        torch.cuda.synchronize(device)


def addresses_of(arguments: Sequence[Any]) -> bytes:
    """As a C array, which ctypes' own arrays take four times as long to make."""
    return struct.pack(f"{len(arguments)}P", *map(ctypes.addressof, arguments))


class Function:
    """A loaded kernel. To be made and launched with `device` as the current one."""

    def __init__(self, code: bytes, name: str, threads: int, shared_bytes: int, device: torch.device) -> None:
        module, self._handle = ctypes.c_void_p(), ctypes.c_void_p()
        require_context(device)
        call("cuModuleLoadData", ctypes.byref(module), code)
        call("cuModuleGetFunction", ctypes.byref(self._handle), module, name.encode())
        call("cuFuncSetAttribute", self._handle, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
        self._sizes, self._device = (threads, 1, 1, shared_bytes), device

    def launch(self, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        """On torch's current stream. `arguments` are ctypes values."""
        require_context(self._device)
        stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(self._device.index))  # as Triton asks for it
        call("cuLaunchKernel", self._handle, *(*grid, 1, 1)[:3], *self._sizes, stream, addresses_of(arguments), None)
