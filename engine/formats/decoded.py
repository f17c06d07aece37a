"""Stored formats that no precision runs as they are. They are decoded, and then run in any."""

from torch import Tensor

from .int4 import CodebookInt4
from .stored import (
    FP8_TYPES,
    Options,
    Part,
    Parts,
    StoredFormat,
    row_scale,
    scale_of,
)

FOR_SMALL_CARDS = CodebookInt4  # about the size of a 4-bit GGUF file, on every card


def _fp8_parts(n: int, k: int, options: Options) -> dict[str, Part]:
    return {"weight": Part(FP8_TYPES, [(n, k)]), "weight_scale": row_scale(n)._replace(required=False)}


def _decode_fp8(parts: Parts, rows: slice, options: Options) -> Tensor:
    values = parts["weight"][rows].float()
    return values * scale_of(parts, "weight_scale", rows)[:, None] if "weight_scale" in parts else values


STORED = dict.fromkeys(["float8_e4m3fn", "float8_e5m2"], StoredFormat(_fp8_parts, _decode_fp8))
