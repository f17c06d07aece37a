import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import triton_launcher
from ..common.triton_primitives import magnitude_bits
from ..gpu import Tuning
from ..quantize.rows import LARGEST_CHUNK, in_row, load_row, row_options
from . import exponents as e8m0
from .exponents import powers_of, swizzled_shape
from .twin import FP8

BLOCK, NOT_FINITE = tl.constexpr(e8m0.BLOCK), tl.constexpr(e8m0.NOT_FINITE)
PART_OF_A_ROW = 1024


@triton.jit
def _exponent_of(peak_bits: tl.tensor) -> tl.tensor:
    return tl.where(peak_bits < 0x7F800000, tl.maximum(((peak_bits + 0x1FFFFF) >> 23) - 8, 0), NOT_FINITE)


@triton.jit
def _power_of(exponent: tl.tensor) -> tl.tensor:
    return (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _fp8_byte(x: tl.tensor) -> tl.tensor:
    """For a GPU without the type. Rounds to the nearest, ties to even; |x| is at most 448."""
    bits = magnitude_bits(x)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True) & 15  # this sum's last bit is worth 2^-9
    return (tl.where(tl.abs(x) < 0.015625, subnormal, normal) | x.to(tl.int32, bitcast=True) >> 24 & 128).to(tl.uint8)


@triton.jit
def quantize_fp8_kernel(
    x_ptr: tl.tensor,
    modulation_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    x_stride: tl.tensor,
    eps: tl.tensor,
    CHUNK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, peaks = tl.program_id(0).to(tl.int64), tl.zeros((CHUNK,), tl.int32)
    chunks = load_row(x_ptr + row * x_stride, modulation_ptr, eps, CHUNK, WIDTH)
    for i in tl.static_range(len(chunks)):
        peaks = tl.maximum(peaks, magnitude_bits(chunks[i].to(tl.float32)))
    exponent = _exponent_of(tl.max(peaks))
    tl.store(scale_ptr + row, _power_of(exponent))
    for i in tl.static_range(len(chunks)):
        codes = (chunks[i].to(tl.float32) * _power_of(254 - exponent)).to(tl.float8e4nv)
        tl.store(codes_ptr + row * WIDTH + i * CHUNK + tl.arange(0, CHUNK), codes, in_row(i * CHUNK, CHUNK, WIDTH))


@triton.jit(do_not_specialize=["rows"])
def quantize_mxfp8_kernel(
    x_ptr: tl.tensor,
    modulation_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    swizzled_ptr: tl.tensor,
    x_stride: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    """A program takes BLOCKS blocks of a row, which under a modulation are all of it. Padding rows have some too."""
    parts = tl.cdiv(width, BLOCKS * BLOCK)
    row, block = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * BLOCKS + tl.arange(0, BLOCKS)
    column = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    real = (column < width) & (row < rows)
    x = tl.load(x_ptr + row * x_stride + column, real, 0.0).to(tl.float32)
    if modulation_ptr is not None:
        x = tl.where(real, x - tl.sum(x) / width, 0.0)
        x *= (1 + tl.load(modulation_ptr + column, real, 0.0).to(tl.float32)) * tl.rsqrt(tl.sum(x * x) / width + eps)

    peak_bits = tl.max(magnitude_bits(x), 1)
    exponent = _exponent_of(peak_bits)
    x = tl.where((peak_bits > 0)[:, None], x * _power_of(254 - exponent)[:, None], 0.0)
    codes = _fp8_byte(x) if codes_ptr.dtype.element_ty == tl.uint8 else x.to(tl.float8e4nv)
    tl.store(codes_ptr + row * width + column, codes, real)
    across = tl.cdiv(width, 4 * BLOCK)
    place = (row // 128 * across + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    tl.store(swizzled_ptr + place, exponent.to(tl.uint8), block < 4 * across)


@triton.jit(do_not_specialize=["rows", "blocks"])
def fold_exponents_kernel(
    codes_ptr: tl.tensor,
    exponents_ptr: tl.tensor,
    top_ptr: tl.tensor,
    folded_ptr: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * BLOCKS
    block = first + tl.arange(0, BLOCKS)
    row = first // blocks + ((first % blocks).to(tl.int32) + tl.arange(0, BLOCKS)) // blocks
    at, real = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], row < rows
    drop = tl.load(top_ptr + row, real).to(tl.int32) - tl.load(exponents_ptr + block, real).to(tl.int32)
    folded = tl.load(codes_ptr + at, real[:, None]).to(tl.float32) * _power_of(tl.maximum(127 - drop, 0))[:, None]
    tl.store(folded_ptr + at, folded.to(tl.float8e4nv), real[:, None])


def quantize_fp8(x: Tensor, modulation: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    codes, scale = x.new_empty(x.shape, dtype=FP8), x.new_empty(len(x), dtype=torch.float32)
    triton_launcher.launch(quantize_fp8_kernel, (len(x),), x, modulation, codes, scale, eps=eps, **row_options(x))
    return codes, scale


def quantize_mxfp8(
    x: Tensor, modulation: Tensor | None, eps: float, codes: Tensor, swizzled: Tensor, *, tuning: Tuning
) -> None:
    rows, width = x.shape
    if x.stride(1) != 1 or not (codes.is_contiguous() and swizzled.is_contiguous()):
        raise ValueError(f"x and its codes need dense rows: got strides {x.stride()}, {codes.stride()}")
    part = PART_OF_A_ROW if modulation is None else max(PART_OF_A_ROW, triton.next_power_of_2(width))
    programs = swizzled_shape(rows, width)[0] * triton.cdiv(width, part)
    tensors = x, modulation, codes if tuning.has_fp8 else codes.view(torch.uint8), swizzled
    options = {"BLOCKS": part // e8m0.BLOCK, "num_warps": part // PART_OF_A_ROW}
    triton_launcher.launch(quantize_mxfp8_kernel, (programs,), *tensors, x.stride(0), eps, rows, width, **options)


def fold_exponents(codes: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor]:
    if codes.numel() != exponents.numel() * e8m0.BLOCK or not (codes.is_contiguous() and exponents.is_contiguous()):
        raise ValueError(f"codes {tuple(codes.shape)} and exponents {tuple(exponents.shape)} must be dense, and agree")
    top, folded, (rows, blocks) = exponents.amax(1), torch.empty_like(codes), exponents.shape
    at_once = LARGEST_CHUNK // e8m0.BLOCK
    programs = triton.cdiv(rows * blocks, at_once)
    triton_launcher.launch(fold_exponents_kernel, (programs,), codes, exponents, top, folded, rows, blocks, at_once)
    return folded, powers_of(top)
