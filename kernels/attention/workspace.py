"""The memory that 8-bit attention needs besides its inputs and its output. The kernels allocate from this plan.

Sizes are Python ints, which have no width to overflow.
"""

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..gpu import OLDEST_GENERATION
from .segments import TILE

HEAD_DIMS = (64, 128)
ALIGNMENT = 256
LONGEST = 2**30  # tokens
# The kernels count a group's channels and blocks in 32 bits.
MOST_HEADS_A_GROUP = 65535
MOST_ROWS_A_GROUP = 2**31 - 1  # heads times tokens


class Region(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int
    nbytes: int  # with the padding that aligns the next


class Workspace(NamedTuple):
    nbytes: int
    regions: tuple[Region, ...]
    heads_per_group: int  # counted across batch rows; the groups use the same bytes in turn
    groups: int


def _laid_out(*tensors: tuple[str, tuple[int, ...], torch.dtype]) -> tuple[Region, ...]:
    regions, offset = [], 0
    for name, shape, dtype in tensors:
        size = math.prod(shape) * dtype.itemsize
        regions.append(Region(name, shape, dtype, offset, size + -size % ALIGNMENT))
        offset += regions[-1].nbytes
    return tuple(regions)


@lru_cache(64)
def key_regions(heads: int, length: int, head_dim: int) -> tuple[Region, ...]:
    """A `KeySegment`'s tensors. Queries need none: the kernel quantizes them as it reads them."""
    tiles = -(-length // TILE)
    return _laid_out(
        ("keys", (heads, tiles, head_dim // 16, TILE, 16), torch.int8),
        ("key_scale", (heads, tiles), torch.float32),
        ("key_mean", (heads, head_dim), torch.float32),
        ("values", (heads, tiles, TILE // 16, head_dim, 16), torch.int8),
        ("value_scale", (heads, head_dim), torch.float32),
        ("value_mean", (heads, head_dim), torch.float32),
    )


def size_of(regions: Sequence[Region]) -> int:
    return sum(region.nbytes for region in regions)


def _buffer(nbytes: int, device: torch.device) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def allocate(regions: Sequence[Region], device: torch.device) -> list[Tensor]:
    buffer = _buffer(size_of(regions), device)
    return [
        buffer[r.offset : r.offset + math.prod(r.shape) * r.dtype.itemsize].view(r.dtype).view(r.shape) for r in regions
    ]


@lru_cache(64)
def plan(batch: int, heads: int, q_len: int, k_len: int, head_dim: int, budget: float | None) -> Workspace:
    """A group is some whole batch rows, or some heads of one."""
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"the head size must be 64 or 128, not {head_dim}")
    for name, size in {"batch": batch, "heads": heads, "q_len": q_len, "k_len": k_len}.items():
        if not 0 < size <= LONGEST:
            raise ValueError(f"{name} must be from 1 to {LONGEST:,}, not {size:,}")
    if budget is not None and not budget >= 0:  # so NaN too
        raise ValueError(f"budget must be a number of bytes, not {budget}")

    def regions(group: int) -> tuple[Region, ...]:
        return key_regions(group, k_len, head_dim)

    most = min(MOST_HEADS_A_GROUP, MOST_ROWS_A_GROUP // (max(q_len, k_len) + TILE), batch * heads)
    if budget is not None and size_of(regions(most)) > budget:
        if (one_head := size_of(regions(1))) > budget:
            raise torch.OutOfMemoryError(f"attention needs {one_head:,} bytes for one head, and has {int(budget):,}")
        most = int(budget) // one_head
    if most >= heads:
        groups = -(-batch // (most // heads))
        group = -(-batch // groups) * heads  # even groups, since a small last one would leave the GPU half idle
    else:
        a_row = -(-heads // most)
        group, groups = -(-heads // a_row), batch * a_row
    return Workspace(size_of(regions(group)), regions(group), group, groups)


def attention_workspace(
    batch: int, heads: int, q_len: int, k_len: int, head_dim: int, *, budget: float | None = None, generation: int = 90
) -> Workspace:
    """What `quantized_attention` allocates besides its output. It needs no GPU.

    budget: the most bytes to use, by working through the heads in groups.
    generation: the GPU's compute capability, as 86 for 8.6. Every one needs the same bytes.
    """
    if generation < OLDEST_GENERATION:
        raise ValueError(f"generation must be a compute capability of {OLDEST_GENERATION} or more, not {generation}")
    # As Python's, since NumPy's would wrap.
    batch, heads, q_len, k_len, head_dim = map(operator.index, (batch, heads, q_len, k_len, head_dim))
    return plan(batch, heads, q_len, k_len, head_dim, budget)
