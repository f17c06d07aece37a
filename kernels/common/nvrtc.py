"""Compiles CUDA C++ with the NVRTC that torch ships. It needs no GPU, no toolkit and no C compiler."""

import ctypes
import locale
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import torch

from . import disk_cache

KERNELS = Path(__file__).parents[1]


@cache
def _library() -> ctypes.CDLL:
    """That of torch's own CUDA, whose code the driver is therefore known to load."""
    major = str(torch.version.cuda).split(".")[0]
    if sys.platform == "win32":
        name, folders = f"nvrtc64_{major}0_0.dll", [Path(torch.__file__).with_name("lib")]
    else:
        name, folders = f"libnvrtc.so.{major}", [x for entry in sys.path for x in Path(entry).glob("nvidia/*/lib")]
    for folder in folders:
        if (folder / name).exists():
            for builtins in folder.glob("libnvrtc-builtins.so.*"):  # NVRTC 13 does not look beside itself
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(folder / name))
    return ctypes.CDLL(name)  # a torch from conda, or one built against a toolkit


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise RuntimeError(f"{function} gave the error {status}")


def version() -> tuple[int, int]:
    _call("nvrtcVersion", ctypes.byref(major := ctypes.c_int()), ctypes.byref(minor := ctypes.c_int()))
    return major.value, minor.value


def _target(generation: int) -> str:
    """Code for sm_120 runs on sm_121 too, which an older NVRTC does not know, if it is not built for sm_120a."""
    _call("nvrtcGetNumSupportedArchs", ctypes.byref(count := ctypes.c_int()))
    _call("nvrtcGetSupportedArchs", known := (ctypes.c_int * count.value)())
    nearest = max((n for n in known if n // 10 == generation // 10 and n <= generation), default=generation)
    return f"sm_{nearest}" + "a" * (nearest == generation in (90, 120, 121))  # with instructions that only it has


def _strings(texts: Sequence[bytes]) -> ctypes.Array:
    return (ctypes.c_char_p * len(texts))(*texts)


def _compile(name: str, text: bytes, headers: Mapping[bytes, bytes], options: Sequence[bytes]) -> dict[str, bytes]:
    program, included = ctypes.c_void_p(), (len(headers), _strings([*headers.values()]), _strings([*headers]))
    _call("nvrtcCreateProgram", ctypes.byref(program), text, name.encode(), *included)

    def output(kind: str) -> bytes:
        _call(f"nvrtcGet{kind}Size", program, ctypes.byref(size := ctypes.c_size_t()))
        _call(f"nvrtcGet{kind}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    settings = locale.setlocale(locale.LC_ALL)  # NVRTC 12.4 resets it, and with it the encoding of every later file
    try:
        if _library().nvrtcCompileProgram(program, len(options), _strings(options)):
            raise RuntimeError(f"NVRTC cannot build {name}: {output('ProgramLog')[:-1].decode()}")
        return {kind: output(kind) for kind in ("CUBIN", "PTX")}
    finally:
        if locale.setlocale(locale.LC_ALL) != settings:
            locale.setlocale(locale.LC_ALL, settings)
        _call("nvrtcDestroyProgram", ctypes.byref(program))


def header_paths(source: Path) -> list[Path]:
    """Of two with one name, the later counts."""
    return sorted({*KERNELS.rglob("*.cuh"), *source.parent.glob("*.cuh")})


def build(source: Path, definitions: Mapping[str, object], generation: int, kind: str = "CUBIN") -> bytes:
    """The machine code, or its "PTX". Any header of the kernels is found by its name alone."""
    options = [f"--gpu-architecture={_target(generation)}", "--std=c++17"]
    # Not as options, which would reach NVRTC's own header too.
    macros = "".join(f"#define {name} {value}\n" for name, value in definitions.items())
    text = f"{macros}#line 1\n".encode() + source.read_bytes()
    headers = {path.name.encode(): path.read_bytes() for path in header_paths(source)}
    key = text, headers, options, version()
    if cached := disk_cache.read("kernels", (key, kind)):
        return cached
    built = _compile(source.name, text, headers, [option.encode() for option in options])
    for name, code in built.items():
        disk_cache.write("kernels", (key, name), code)
    return built[kind]
