import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import triton_launcher
from ..common.hadamard import convrot_factor
from ..common.nibbles import INT4_GROUP
from ..common.triton_primitives import SMALLEST_PEAK, peak_of, rounded
from . import INT4_PEAK
from .rows import load_row, row_options

GROUP, PEAK = tl.constexpr(INT4_GROUP), tl.constexpr(INT4_PEAK)


@triton.jit
def _load_factor(factor_ptr: tl.tensor) -> tl.tensor:
    sixteen = tl.arange(0, 16)
    return tl.load(factor_ptr + sixteen[:, None] * 16 + sixteen[None, :])


@triton.jit
def _in_file_order(x: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.reshape(x, (x.shape[0] // 256, 16, 16)), (0, 2, 1)), (x.shape[0],))


@triton.jit
def _rotate(x: tl.tensor, factor: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Each 16 x 16 group G becomes (F G F) transposed. In bf16, because outliers would overflow fp16."""
    x = tl.dot(tl.reshape(x.to(tl.bfloat16), (CHUNK // 16, 16)), factor)
    x = tl.permute(tl.reshape(x.to(tl.bfloat16), (CHUNK // 256, 16, 16)), (0, 2, 1))
    return tl.reshape(tl.dot(tl.reshape(x, (CHUNK // 16, 16)), factor), (CHUNK,))


@triton.jit
def quantize_int4_kernel(
    x_ptr: tl.tensor,
    modulation_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rotated_ptr: tl.tensor,
    x_stride: tl.tensor,
    eps: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, factor = tl.program_id(0).to(tl.int64), _load_factor(factor_ptr)
    chunks = load_row(x_ptr + row * x_stride, modulation_ptr, eps, CHUNK, CHUNKS)
    for i in tl.static_range(CHUNKS):
        rotated = _in_file_order(_rotate(chunks[i], factor, CHUNK).to(tl.bfloat16))
        tl.store(rotated_ptr + (row * CHUNKS + i) * CHUNK + tl.arange(0, CHUNK), rotated)
    # Read back, because Triton 3.6 takes a wrong maximum along a group in the layout that the rotation leaves.
    tl.debug_barrier()
    within = tl.arange(0, CHUNK // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    for i in tl.static_range(CHUNKS):
        place = row * CHUNKS + i
        groups = tl.load(rotated_ptr + place * CHUNK + within).to(tl.float32)
        peaks = peak_of(groups, 1)
        tl.store(scales_ptr + place * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP), peaks / PEAK)
        codes = rounded(tl.clamp(groups * tl.fdiv(PEAK, tl.maximum(peaks, SMALLEST_PEAK))[:, None], -7.0, 7.0)) & 15
        even, odd = tl.split(tl.reshape(codes, (CHUNK // 2, 2)))
        tl.store(packed_ptr + place * (CHUNK // 2) + tl.arange(0, CHUNK // 2), (even | odd << 4).to(tl.uint8))


def quantize_int4(x: Tensor, modulation: Tensor | None, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    (rows, width), options, factor = x.shape, row_options(x), convrot_factor(x.device, torch.bfloat16)
    packed, rotated = x.new_empty(rows, width // 2, dtype=torch.uint8), x.new_empty(x.shape, dtype=torch.bfloat16)
    scales = x.new_empty(rows, width // INT4_GROUP, dtype=torch.float32)
    triton_launcher.launch(
        quantize_int4_kernel, (rows,), x, modulation, factor, packed, scales, rotated, eps=eps, **options
    )
    return packed, scales, rotated
