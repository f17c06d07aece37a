"""Launches `statistics.cu` and `keys.cu`."""

import math
from ctypes import Structure, c_int, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from ..common import cuda_launcher
from ..common.cuda_launcher import address_of, aligned
from ..rope import NormRope
from ..rope.heads import HeadsArgument, NormRopeArgument
from .segments import SAMPLES, TILE, KeySegment
from .workspace import allocate, key_regions

STATISTICS, QUANTIZER = (Path(__file__).with_name(name) for name in ("statistics.cu", "keys.cu"))
STATISTICS_THREADS, QUANTIZE_THREADS = 4 * SAMPLES, 2 * TILE
SHARED_BYTES = STATISTICS_THREADS // 32 * 128 * 4  # a float for each warp and channel


class SegmentArgument(Structure):
    """`Segment` in `format.cuh`. Without one, it has no keys."""

    _fields_ = (("tensors", c_void_p * 7), ("length", c_int))

    def __init__(self, segment: KeySegment | None, device: torch.device) -> None:
        if segment is not None:
            super().__init__(tuple(address_of(x, device) for x in segment), segment.length)


def quantize_keys(k: Tensor, v: Tensor, norm_rope: NormRope | None = None, mask: Tensor | None = None) -> KeySegment:
    (length, *_, head_dim), heads, k, v = k.shape, math.prod(k.shape[1:-1]), aligned(k), aligned(v)
    order = None if mask is None else (~mask).contiguous().view(torch.uint8).argsort(dim=1, stable=True).int()
    counts = None if mask is None else mask.sum(1, dtype=torch.int32)
    segment = KeySegment.of(allocate(key_regions(heads, length, head_dim), k.device), length, counts)
    inputs = HeadsArgument("k", k, k), HeadsArgument("v", v, k), NormRopeArgument(norm_rope, k), order
    arguments = *inputs, SegmentArgument(segment, k.device), heads
    variant = {"IN": k.dtype, "D": head_dim, "T": TILE, "ROPE": norm_rope is not None, "MASKED": mask is not None}
    for source, name, threads, blocks_a_head in (
        (STATISTICS, "key_statistics_kernel", STATISTICS_THREADS, head_dim // 32 + 1),
        (QUANTIZER, "quantize_keys_kernel", QUANTIZE_THREADS, -(-length // TILE)),
    ):
        kernel = cuda_launcher.kernel(source, name, threads, SHARED_BYTES, **variant)
        kernel.launch(k.device, heads * blocks_a_head, *arguments)
    return segment
