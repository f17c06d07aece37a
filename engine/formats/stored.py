"""How to describe a format in which ComfyUI stores a layer."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ...kernels.common.hadamard import GROUP
from ...kernels.fp8.exponents import swizzled_shape

FLOATS = ("BF16", "F16", "F32", "F64")
FP8_TYPES = ("F8_E4M3", "F8_E5M2")
PACKED = ("I8", "U8")
SCALAR = [(), (1,), (1, 1)]

Options = Mapping[str, Any]  # from the layer's marker
Parts = Mapping[str, Tensor]  # the layer's tensors, by what follows its name


class Part(NamedTuple):
    types: tuple[str, ...]
    shapes: list[tuple[int, ...]]
    required: bool = True


class StoredFormat(NamedTuple):
    parts: Callable[[int, int, Options], dict[str, Part]]  # of a layer [N, K]; ValueError if the options cannot be
    decode: Callable[[Parts, slice, Options], Any]  # some rows: a `Weight`, or fp32 maybe with padding columns
    bits: int = 8  # of `weight`, for each value
    told_by: str | None = None  # a part that no other format has, for files without markers


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def row_scale(n: int) -> Part:
    return Part(FLOATS, [(n, 1), (n,), *SCALAR])


def scale_of(parts: Parts, name: str, rows: slice) -> Tensor:
    return parts[name].float().flatten().expand(len(parts["weight"]))[rows]


def rotation_group(options: Options) -> int:
    return options.get("convrot_groupsize", GROUP)


def check_rotation(k: int, options: Options) -> None:
    group = rotation_group(options)
    if type(group) is not int or group not in (4, 16, 64, 256, 1024, 4096) or k % group:
        raise ValueError(f"its convrot_groupsize, {group!r}, must be a power of 4 that divides {k}")


def swizzled_part(n: int, k: int, block: int, types: tuple[str, ...]) -> Part:
    rows, columns = swizzled_shape(n, k, block)
    return Part(types, [(rows, columns), (rows * columns,)])
