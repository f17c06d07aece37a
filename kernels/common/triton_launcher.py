"""Launches Triton's kernels through the driver. Triton's own launcher needs a C compiler and Python's headers."""

import re
from collections.abc import Iterator, Sequence
from ctypes import c_float, c_int32, c_int64, c_void_p
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from . import driver
from .cuda_launcher import ALIGNMENT, address_of

POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
SCALARS: dict[str, Any] = {"fp32": c_float, "i32": c_int32, "i64": c_int64}

Signature = tuple[tuple[str, object], ...]  # each argument's type, then its value or whether 16 divides it
Options = tuple[tuple[str, object], ...]


def _describe(parameter: Any, value: Any) -> tuple[str, object]:
    if parameter.is_constexpr or value is None:
        return "constexpr", value
    if isinstance(value, Tensor):
        return POINTERS[value.dtype], value.data_ptr() % ALIGNMENT == 0
    if isinstance(value, float):
        return "fp32", False
    return "i32" if value < 2**31 else "i64", value % ALIGNMENT == 0 and not parameter.do_not_specialize


def build(kernel: Any, signature: Signature, options: Options, generation: int) -> Any:
    types = {name: kind for name, (kind, _) in zip(kernel.arg_names, signature, strict=True)}
    constants = {(i,): fact for i, (kind, fact) in enumerate(signature) if kind == "constexpr"}
    divisible = {(i,): [["tt.divisibility", ALIGNMENT]] for i, (_, fact) in enumerate(signature) if fact}
    source = ASTSource(kernel, types, constants, {i: hint for i, hint in divisible.items() if i not in constants})
    return triton.compile(source, GPUTarget("cuda", generation, 32), dict(options))


@cache
def load(kernel: Any, signature: Signature, options: Options, device: torch.device) -> tuple[driver.Function, int]:
    """With the number of its parameters. Triton adds some for scratch memory, which none of our kernels uses."""
    major, minor = torch.cuda.get_device_capability(device)
    built = build(kernel, signature, options, 10 * major + minor)
    threads, shared_bytes = 32 * built.metadata.num_warps, built.metadata.shared
    parameters = set(re.findall(rf"\b{built.name}_param_\d+", built.asm["ptx"]))
    return driver.Function(built.asm["cubin"], built.name, threads, shared_bytes, device), len(parameters)


def _as_ctypes(signature: Signature, values: Sequence[Any], device: torch.device) -> Iterator[Any]:
    for (kind, _), value in zip(signature, values, strict=True):
        if kind != "constexpr":
            yield SCALARS[kind](value) if kind in SCALARS else c_void_p(address_of(value, device))


def launch(kernel: Any, grid: Sequence[int], *positional: Any, **named: Any) -> None:
    """As `kernel[grid](...)`, on the device of the first argument."""
    device, named = positional[0].device, named | dict(zip(kernel.arg_names, positional, strict=False))
    values = [named.pop(name) for name in kernel.arg_names]
    signature = tuple(map(_describe, kernel.params, values))
    function, parameters = load(kernel, signature, tuple(named.items()), device)
    arguments = list(_as_ctypes(signature, values, device))
    function.launch(grid, arguments + [c_void_p()] * (parameters - len(arguments)))
