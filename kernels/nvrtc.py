"""Builds CUDA C++ at run time and launches it on torch's stream, through cuda-python and the NVRTC that torch ships."""

import ctypes
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch


def checked(returned: tuple) -> Any:
    """cuda-python returns a status, then what the C function writes."""
    if status := returned[0]:
        kind = torch.OutOfMemoryError if "OUT_OF_MEMORY" in status.name else RuntimeError
        raise kind(status.name)
    return returned[-1]


def build(source: Path, definitions: Mapping[str, object], generation: int, kind: str = "CUBIN") -> bytes:
    """The machine code, or its "PTX". It needs no GPU, and is kept in Triton's cache: a build takes 0.4 s."""
    from triton.runtime.cache import get_cache_manager

    try:
        from cuda.bindings import nvrtc  # here, since most paths run without it

        version = nvrtc.nvrtcVersion()  # loads the library
    except (ImportError, RuntimeError) as error:
        wanted = f"cuda-bindings=={str(torch.version.cuda).split('.')[0]}.*"
        raise RuntimeError(f"NVRTC is out of reach: install `{wanted}`, which goes with this torch ({error})") from None

    target = "90a" if generation == 90 else generation  # with the instructions that only Hopper has
    options = [f"--gpu-architecture=sm_{target}", *(f"-D{name}={value}" for name, value in definitions.items())]
    headers = sorted(source.parent.glob("*.cuh"))
    included = [header.read_bytes() for header in headers], [header.name.encode() for header in headers]
    text = source.read_bytes()
    cache = get_cache_manager(hashlib.sha256(repr((text, included, options, version)).encode()).hexdigest())
    if path := cache.get_file(name := f"{source.stem}.{kind.lower()}"):
        return Path(path).read_bytes()
    program = checked(nvrtc.nvrtcCreateProgram(text, source.name.encode(), len(headers), *included))

    def output(kind: str) -> bytes:
        buffer = bytes(checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
        checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer))
        return buffer

    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]:
            raise RuntimeError(f"NVRTC cannot build {source.name}: {output('ProgramLog').decode()}")
        cache.put(built := output(kind), name)
        return built
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def pointer(x: torch.Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if x is None else x.data_ptr())


class Kernel:
    """To be made and launched with `device` as the current one."""

    def __init__(
        self, source: Path, name: str, definitions: Mapping[str, object], shared_bytes: int, device: torch.device
    ) -> None:
        major, minor = torch.cuda.get_device_capability(device)
        code = build(source, definitions, 10 * major + minor)
        from cuda.bindings import driver

        module = checked(driver.cuModuleLoadData(code))
        self._function = checked(driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))
        self._driver, self._shared_bytes, self._device = driver, shared_bytes, device

    def launch(self, blocks: int, threads: int, arguments: Sequence[Any]) -> None:
        """`arguments` are ctypes values."""
        addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        stream = self._driver.CUstream(torch.cuda.current_stream(self._device).cuda_stream)
        sizes = blocks, 1, 1, threads, 1, 1, self._shared_bytes
        checked(self._driver.cuLaunchKernel(self._function, *sizes, stream, ctypes.addressof(addresses), 0))
