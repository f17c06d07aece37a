"""The stored formats that our kernels run as they are, and how `convert` writes them."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.common.hadamard import GROUP
from ...kernels.common.nibbles import CODEBOOK_GROUP
from ...kernels.fp8.exponents import BLOCK, swizzle, swizzled_shape, unswizzle
from ...kernels.fp8.twin import FP8
from ..files.tensor_file import Entry
from . import BlockFp8, CodebookInt4, LowRankInt4, Quantized
from .stored import Options, Parts, rotation_group, scale_of

MARKER_BYTES = 80  # padded, as every other tensor's length is, so that those after it stay aligned in a mapped file


def _uniform_codebooks(rows: Tensor) -> Tensor:
    return torch.arange(-8, 8, dtype=torch.float32, device=rows.device).expand(len(rows), -1)


def _read_mxfp8(parts: Parts, rows: slice, options: Options) -> BlockFp8:
    codes = parts["weight"][rows].view(torch.uint8)
    return BlockFp8(codes, unswizzle(parts["weight_scale"], rows, codes.shape[1] // BLOCK))


def _read_w4a8(parts: Parts, rows: slice, options: Options) -> CodebookInt4:
    packed, steps = (parts[name][rows].view(torch.uint8) for name in ("weight", "weight_s_rel"))
    steps = steps.repeat_interleave(options.get("group_size", CODEBOOK_GROUP) // CODEBOOK_GROUP, 1)
    codebook = parts.get("weight_codebook")
    codebooks = _uniform_codebooks(packed) if codebook is None else codebook.float().expand(len(packed), -1)
    return CodebookInt4(packed, steps, codebooks, scale_of(parts, "weight_s_channel", rows))


def _read_w4a4(parts: Parts, rows: slice, options: Options) -> LowRankInt4:
    return LowRankInt4.of_rows(parts["weight"][rows].view(torch.uint8), scale_of(parts, "weight_scale", rows))


def _read_w4a4_for_int8_activations(parts: Parts, rows: slice, options: Options) -> CodebookInt4:
    packed = parts["weight"][rows].view(torch.uint8) ^ 0x88  # each code plus 8
    steps = packed.new_full((len(packed), 2 * packed.shape[1] // CODEBOOK_GROUP), 0x38)  # 1.0 in FP8
    return CodebookInt4(packed, steps, _uniform_codebooks(packed), scale_of(parts, "weight_scale", rows))


# By format and precision. INT8 needs none, since `decode` keeps codes that are on its grid.
READERS: dict[tuple[str, str], Callable[[Parts, slice, Options], Quantized]] = {
    ("mxfp8", "mxfp8"): _read_mxfp8,
    ("asym_w4a8_int8", "int4"): _read_w4a8,
    ("convrot_w4a4", "int4"): _read_w4a4_for_int8_activations,
    ("convrot_w4a4", "int4-a4"): _read_w4a4,
}


def own_precision(options: Options, entry_of: Callable[[str], Entry | None]) -> str | None:
    """That which runs a layer as its file means it to be run. None for a float layer, or a format without a kernel."""
    name, steps = options.get("format"), entry_of("weight_s_rel")
    if name == "mxfp8":
        return "mxfp8"
    if rotation_group(options) != GROUP:
        return None
    if name == "int8_tensorwise" and options.get("convrot"):
        return "int8"
    if name == "convrot_w4a4":
        return "int4" if options.get("linear_dtype") == "int8" else "int4-a4"
    if name == "asym_w4a8_int8" and steps and steps.type in ("F8_E4M3", "U8") and not entry_of("weight_correction"):
        return None if options.get("group_size", CODEBOOK_GROUP) % CODEBOOK_GROUP else "int4"
    return None


class Writer(NamedTuple):
    options: Options
    entries: Callable[[int, int], dict[str, Entry]]  # of a layer [N, K]
    tensors: Callable[[Any], tuple[Tensor, ...]]  # in that order

    def marker(self) -> Tensor:
        return torch.tensor(list(json.dumps(self.options).encode().ljust(MARKER_BYTES)), dtype=torch.uint8)


WRITERS = {
    "int8": Writer(
        {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": GROUP},
        lambda n, k: {"weight": Entry("I8", (n, k)), "weight_scale": Entry("F32", (n, 1))},
        tuple,
    ),
    "mxfp8": Writer(
        {"format": "mxfp8"},
        # As bytes, which ComfyUI views as E8M0: older safetensors has no such type.
        lambda n, k: {"weight": Entry("F8_E4M3", (n, k)), "weight_scale": Entry("U8", swizzled_shape(n, k))},
        lambda weight: (weight.codes.view(FP8), swizzle(weight.exponents)),
    ),
    "int4": Writer(
        {"format": "asym_w4a8_int8", "group_size": CODEBOOK_GROUP, "convrot_groupsize": GROUP},
        lambda n, k: {
            "weight": Entry("I8", (n, k // 2)),
            "weight_s_rel": Entry("F8_E4M3", (n, k // CODEBOOK_GROUP)),
            "weight_s_channel": Entry("F32", (n,)),
            "weight_codebook": Entry("F32", (16,)),
        },
        lambda weight: (weight.packed, weight.steps, weight.scale, weight.codebooks[0]),
    ),
}
