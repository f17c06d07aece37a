"""Stored formats that no precision runs as they are. They are decoded, and then run in any."""

import torch
from torch import Tensor

from ...kernels.common.nibbles import unpack
from ...kernels.fp8.exponents import unswizzle
from .stored import (
    FLOATS,
    FP8_TYPES,
    PACKED,
    SCALAR,
    Options,
    Part,
    Parts,
    StoredFormat,
    round_up,
    row_scale,
    scale_of,
    swizzled_part,
)

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _fp8_parts(n: int, k: int, options: Options) -> dict[str, Part]:
    return {"weight": Part(FP8_TYPES, [(n, k)]), "weight_scale": row_scale(n)._replace(required=False)}


def _decode_fp8(parts: Parts, rows: slice, options: Options) -> Tensor:
    values = parts["weight"][rows].float()
    return values * scale_of(parts, "weight_scale", rows)[:, None] if "weight_scale" in parts else values


def _nvfp4_parts(n: int, k: int, options: Options) -> dict[str, Part]:
    padded_n, padded_k = round_up(n, 16), round_up(k, 16)
    return {
        "weight": Part(PACKED, [(padded_n, padded_k // 2)]),
        "weight_scale": swizzled_part(padded_n, padded_k, 16, ("F8_E4M3", "U8")),
        "weight_scale_2": Part(FLOATS, SCALAR),
        "pre_quant_scale": Part(FLOATS, [(k,), (1, k)], required=False),
    }


def _decode_nvfp4(parts: Parts, rows: slice, options: Options) -> Tensor:
    codes = unpack(parts["weight"][rows]).unflatten(1, (-1, 2)).flip(2).flatten(1).int()  # the even column is high
    blocks = torch.tensor([*E2M1, *(-level for level in E2M1)], device=codes.device)[codes].unflatten(1, (-1, 16))
    scales = unswizzle(parts["weight_scale"], rows, blocks.shape[1])[..., None].view(torch.float8_e4m3fn).float()
    values = (blocks * (scales * parts["weight_scale_2"].float().flatten())).flatten(1)
    if (input_scale := parts.get("pre_quant_scale")) is not None:  # ComfyUI multiplies the layer's input by it
        values = values[:, : input_scale.numel()] * input_scale.float()
    return values


STORED = {
    **dict.fromkeys(["float8_e4m3fn", "float8_e5m2"], StoredFormat(_fp8_parts, _decode_fp8)),
    "nvfp4": StoredFormat(_nvfp4_parts, _decode_nvfp4, bits=4),
}
