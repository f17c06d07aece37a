"""Launches `norm_rope.cu`."""

from pathlib import Path

from torch import Tensor

from ..common import cuda_launcher
from . import NormRope
from .heads import HeadsArgument, NormRopeArgument

SOURCE = Path(__file__).with_name("norm_rope.cu")
THREADS = 128  # four to a head


def norm_rope_(x: Tensor, norm_rope: NormRope) -> None:
    tokens, heads, head_dim = x.shape
    kernel = cuda_launcher.kernel(SOURCE, "norm_rope_kernel", THREADS, 0, IN=x.dtype, D=head_dim)
    blocks = -(-4 * tokens * heads // THREADS)
    kernel.launch(x.device, blocks, HeadsArgument("x", x, x), NormRopeArgument(norm_rope, x), tokens)
