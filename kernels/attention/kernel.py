"""Launches `attention.cu`."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ..common import cuda_launcher
from ..common.cuda_launcher import aligned
from ..gpu import Tuning, multiprocessors
from ..rope import NormRope
from ..rope.heads import HeadsArgument, NormRopeArgument
from .keys import SegmentArgument
from .segments import TILE, KeySegment, score_scale

SOURCE = Path(__file__).with_name("attention.cu")
# Windows resets a GPU whose launch takes 2 s. An RTX 30's multiprocessor at 1 GHz does this many in a quarter of one.
OPERATIONS_A_MULTIPROCESSOR = 250_000_000_000


class Block(NamedTuple):
    queries: int
    a_multiprocessor: int  # how many its registers hold
    buffers: int  # tiles of keys or values in shared memory


ON_HOPPER = Block(queries=64, a_multiprocessor=3, buffers=4)  # H100, 32,768 tokens: 20.0 ms; 22.2 with 192 queries
# Two blocks of 64 are 4% faster on an H100. But they load each tile twice, which asks much of an RTX card's L2.
ON_WARPS = Block(queries=128, a_multiprocessor=1, buffers=2)
BARRIER_BYTES = 16


def attend(
    q: Tensor,
    prefix: KeySegment | None,
    target: KeySegment,
    out: Tensor,
    norm_rope: NormRope | None = None,
    scale: float | None = None,
    *,
    tuning: Tuning,
) -> None:
    (tokens, *_, head_dim), heads, q = q.shape, q.shape[1:-1].numel(), aligned(q)
    if any(segment.key_mean.shape != (heads, head_dim) for segment in (prefix or target, target)):
        raise ValueError(f"the keys must have {heads} heads of {head_dim}, as q has")
    queries, blocks_at_once, buffers = ON_HOPPER if tuning.hopper else ON_WARPS
    shared_bytes = queries * (head_dim + 4) + buffers * TILE * head_dim + BARRIER_BYTES
    variant = {"IN": q.dtype, "D": head_dim, "T": TILE, "ROPE": norm_rope is not None, "HOPPER": tuning.hopper}
    kernel = cuda_launcher.kernel(
        SOURCE, "attention_kernel", 2 * queries, shared_bytes, BLOCKS=blocks_at_once, **variant
    )
    segments = (SegmentArgument * 2)(SegmentArgument(prefix, q.device), SegmentArgument(target, q.device))
    arguments = HeadsArgument("q", q, q), NormRopeArgument(norm_rope, q), segments, HeadsArgument("out", out, q)

    blocks, keys = heads * -(-tokens // queries), target.length + (prefix.length if prefix else 0)
    waves = max(1, OPERATIONS_A_MULTIPROCESSOR // (blocks_at_once * 4 * queries * keys * head_dim))
    a_launch = waves * blocks_at_once * multiprocessors(q.device)
    for first in range(0, blocks, a_launch):
        kernel.launch(q.device, min(a_launch, blocks - first), *arguments, score_scale(head_dim, scale), tokens, first)
