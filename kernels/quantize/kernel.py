import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..hadamard import GROUP, convrot_factor
from ..primitives import magnitude_bits, to_int8

LARGEST_CHUNK = 4096


@triton.jit
def _rotate(x: tl.tensor, factor: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Each 16 x 16 group G becomes (F G F) transposed. In bf16, because outliers would overflow fp16."""
    x = tl.dot(tl.reshape(x.to(tl.bfloat16), (CHUNK // 16, 16)), factor)
    x = tl.permute(tl.reshape(x.to(tl.bfloat16), (CHUNK // 256, 16, 16)), (0, 2, 1))
    return tl.reshape(tl.dot(tl.reshape(x, (CHUNK // 16, 16)), factor), (CHUNK,))


@triton.jit
def rotate_quantize_kernel(
    x_ptr: tl.tensor,
    modulation_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    x_stride: tl.tensor,
    eps: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    FILE_ORDER: tl.constexpr,
) -> None:
    """One program a row. The row stays in registers as power-of-two chunks, so it is read once."""
    row = tl.program_id(0).to(tl.int64)
    columns, sixteen = tl.arange(0, CHUNK), tl.arange(0, 16)
    factor = tl.load(factor_ptr + sixteen[:, None] * 16 + sixteen[None, :])
    chunks = ()  # type: tuple
    for i in tl.static_range(CHUNKS):
        chunks += (tl.load(x_ptr + row * x_stride + i * CHUNK + columns),)

    if modulation_ptr is not None:
        total, squares = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
        for i in tl.static_range(CHUNKS):
            total += chunks[i].to(tl.float32)
        mean = tl.sum(total) / (CHUNK * CHUNKS)
        for i in tl.static_range(CHUNKS):
            centred = chunks[i].to(tl.float32) - mean
            squares += centred * centred
        inverse_deviation = tl.rsqrt(tl.sum(squares) / (CHUNK * CHUNKS) + eps)

    rotated = ()  # type: tuple
    peaks = tl.zeros((CHUNK,), tl.int32)
    for i in tl.static_range(CHUNKS):
        chunk = chunks[i]
        if modulation_ptr is not None:
            modulation = tl.load(modulation_ptr + i * CHUNK + columns).to(tl.float32)
            chunk = (chunk.to(tl.float32) - mean) * inverse_deviation * (1 + modulation)
        rotated += (_rotate(chunk, factor, CHUNK),)
        peaks = tl.maximum(peaks, magnitude_bits(rotated[i]))

    peak = tl.max(peaks).to(tl.float32, bitcast=True)
    tl.store(scale_ptr + row, peak / 127)
    for i in tl.static_range(CHUNKS):
        codes = to_int8(rotated[i], peak)
        if FILE_ORDER:
            codes = tl.reshape(tl.permute(tl.reshape(codes, (CHUNK // 256, 16, 16)), (0, 2, 1)), (CHUNK,))
        tl.store(codes_ptr + (row * CHUNKS + i) * CHUNK + columns, codes)


def rotate_quantize(
    x: Tensor, modulation: Tensor | None, eps: float, file_order: bool = False
) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    if width % GROUP or x.stride(1) != 1:
        raise ValueError(f"x needs dense rows of a multiple of {GROUP}: got {tuple(x.shape)}, strides {x.stride()}")
    codes, scale = x.new_empty(rows, width, dtype=torch.int8), x.new_empty(rows, dtype=torch.float32)
    chunk = math.gcd(width, LARGEST_CHUNK)
    rotate_quantize_kernel[(rows,)](
        x,
        modulation,
        convrot_factor(x.device, torch.bfloat16),
        codes,
        scale,
        x_stride=x.stride(0),
        eps=eps,
        CHUNK=chunk,
        CHUNKS=width // chunk,
        FILE_ORDER=file_order,
        num_warps=min(4 if width <= 3 * LARGEST_CHUNK else 8, chunk // GROUP),  # the row must fit their registers
    )
    return codes, scale
