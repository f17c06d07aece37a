"""The ways in which ComfyUI stores a layer: what each needs in a header, and how its rows are decoded."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.common.hadamard import GROUP, convrot
from ...kernels.common.nibbles import unpack
from ...kernels.fp8.exponents import swizzled_shape, unswizzle
from ...kernels.fp8.twin import widen
from . import RotatedInt8

FLOATS = ("BF16", "F16", "F32", "F64")
FP8 = ("F8_E4M3", "F8_E5M2")
PACKED = ("I8", "U8")
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
SCALAR = [(), (1,), (1, 1)]

Options = Mapping[str, Any]  # from the layer's marker
Parts = Mapping[str, Tensor]  # the layer's tensors, by what follows its name


class Part(NamedTuple):
    types: tuple[str, ...]
    shapes: list[tuple[int, ...]]
    required: bool = True


class Format(NamedTuple):
    parts: Callable[[int, int, Options], dict[str, Part]]  # of a layer [N, K]; ValueError if the options cannot be
    decode: Callable[[Parts, slice, Options], Tensor | RotatedInt8]  # some rows: in fp32, maybe with padding columns
    bits: int = 8  # of `weight`, for each value


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _row_scale(n: int) -> Part:
    return Part(FLOATS, [(n, 1), (n,), *SCALAR])


def scale_of(parts: Parts, name: str, rows: slice) -> Tensor:
    return parts[name].float().flatten().expand(len(parts["weight"]))[rows]


def rotation_group(options: Options) -> int:
    return options.get("convrot_groupsize", GROUP)


def _check_rotation(k: int, options: Options) -> None:
    group = rotation_group(options)
    if type(group) is not int or group not in (4, 16, 64, 256, 1024, 4096) or k % group:
        raise ValueError(f"its convrot_groupsize, {group!r}, must be a power of 4 that divides {k}")


def _rotated(codes: Tensor, scale: Tensor, options: Options) -> Tensor | RotatedInt8:
    """Where the rotation is the kernels' own, the codes are kept as they are."""
    if (group := rotation_group(options)) == GROUP:
        return RotatedInt8(codes.to(torch.int8), scale)
    return convrot(codes * scale[:, None], group)


def _swizzled(n: int, k: int, block: int, types: tuple[str, ...]) -> Part:
    rows, columns = swizzled_shape(n, k, block)
    return Part(types, [(rows, columns), (rows * columns,)])


def _int8_parts(n: int, k: int, options: Options) -> dict[str, Part]:
    if options.get("convrot"):
        _check_rotation(k, options)
    return {"weight": Part(("I8",), [(n, k)]), "weight_scale": _row_scale(n)}


def _decode_int8(parts: Parts, rows: slice, options: Options) -> Tensor | RotatedInt8:
    codes, scale = parts["weight"][rows], scale_of(parts, "weight_scale", rows)
    return _rotated(codes, scale, options) if options.get("convrot") else codes * scale[:, None]


def _fp8_parts(n: int, k: int, options: Options) -> dict[str, Part]:
    return {"weight": Part(FP8, [(n, k)]), "weight_scale": _row_scale(n)._replace(required=False)}


def _decode_fp8(parts: Parts, rows: slice, options: Options) -> Tensor:
    values = parts["weight"][rows].float()
    return values * scale_of(parts, "weight_scale", rows)[:, None] if "weight_scale" in parts else values


def _mxfp8_parts(n: int, k: int, options: Options) -> dict[str, Part]:
    n, k = _round_up(n, 32), _round_up(k, 32)
    return {"weight": Part(("F8_E4M3",), [(n, k)]), "weight_scale": _swizzled(n, k, 32, ("F8_E8M0", "U8"))}


def _decode_mxfp8(parts: Parts, rows: slice, options: Options) -> Tensor:
    codes = parts["weight"][rows]
    return widen(codes, unswizzle(parts["weight_scale"], rows, codes.shape[1] // 32))


def _nvfp4_parts(n: int, k: int, options: Options) -> dict[str, Part]:
    padded_n, padded_k = _round_up(n, 16), _round_up(k, 16)
    return {
        "weight": Part(PACKED, [(padded_n, padded_k // 2)]),
        "weight_scale": _swizzled(padded_n, padded_k, 16, ("F8_E4M3", "U8")),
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


def _grouped(bits: int) -> Format:
    """Codes that a scale for each group takes to the INT8 grid."""

    def parts_of(n: int, k: int, options: Options) -> dict[str, Part]:
        _check_rotation(k, options)
        if type(group := options.get("group_size", 16)) is not int or group < 1 or k % group:
            raise ValueError(f"its group_size, {group!r}, must divide {k}")
        return {
            "weight": Part(PACKED, [(n, k * bits // 8)]),
            "weight_s_rel": Part(("F8_E4M3", "U8", *FLOATS), [(n, k // group)]),
            "weight_s_channel": Part(FLOATS, [(n,)]),
            "weight_codebook": Part(FLOATS, [(1 << bits,)], required=False),
            "weight_correction": Part(FLOATS, [(k // group, n)], required=False),
        }

    def decode(parts: Parts, rows: slice, options: Options) -> Tensor | RotatedInt8:
        packed, relative = parts["weight"][rows], parts["weight_s_rel"][rows]
        nibbles = packed.shape[1] * 4 // bits
        codes = unpack(packed[:, :nibbles]).int()
        if bits > 4:  # the top bits follow in a plane of their own
            codes |= unpack(packed[:, nibbles:], bits - 4) << 4
        levels = parts["weight_codebook"].float()[codes] if "weight_codebook" in parts else codes - (1 << bits - 1)
        relative = relative.view(torch.float8_e4m3fn) if relative.dtype == torch.uint8 else relative
        grid = (levels.unflatten(1, (relative.shape[1], -1)) * relative.float()[..., None]).round().clamp(-127, 127)
        scale = scale_of(parts, "weight_s_channel", rows) + 0 * grid.sum((1, 2))  # a NaN must not hide in the codes
        if "weight_correction" not in parts:
            return _rotated(grid.flatten(1), scale, options)
        rotated = grid * scale[:, None, None] + parts["weight_correction"].T[rows, :, None].float()
        return convrot(rotated.flatten(1), rotation_group(options))

    return Format(parts_of, decode, bits)


def _w4a4_parts(n: int, k: int, options: Options) -> dict[str, Part]:
    _check_rotation(k, options)
    return {"weight": Part(PACKED, [(n, k // 2)]), "weight_scale": _row_scale(n)}


def _decode_w4a4(parts: Parts, rows: slice, options: Options) -> Tensor | RotatedInt8:
    signed = (unpack(parts["weight"][rows]).int() ^ 8) - 8
    return _rotated(signed, scale_of(parts, "weight_scale", rows), options)


FORMATS = {
    "int8_tensorwise": Format(_int8_parts, _decode_int8),
    "float8_e4m3fn": Format(_fp8_parts, _decode_fp8),
    "float8_e5m2": Format(_fp8_parts, _decode_fp8),
    "mxfp8": Format(_mxfp8_parts, _decode_mxfp8),
    "nvfp4": Format(_nvfp4_parts, _decode_nvfp4, 4),
    "asym_w4a8_int8": _grouped(4),
    "w6a8_int8": _grouped(6),
    "convrot_w4a4": Format(_w4a4_parts, _decode_w4a4, 4),
}
