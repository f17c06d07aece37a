"""What each GPU generation offers, and the tiles that suit it.

Tiles come from this table and never from timing at run time, so the same inputs always give the same bits.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache

import torch

OLDEST_GENERATION = 80  # Triton has no tensor-core path before Ampere


@dataclass(frozen=True)
class GemmTile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@dataclass(frozen=True)
class AttentionTile:
    queries: int
    keys: int  # also how many keys share a scale, and what a run is padded to
    warps: int
    stages: int
    max_registers: int | None = None


@dataclass(frozen=True)
class Tuning:
    descriptors: bool  # load tiles through the copy engine (TMA) instead of pointers
    value_dtype: torch.dtype  # how attention stores V
    gemm: GemmTile
    attention: AttentionTile


# These fit the 99 KB of shared memory that consumer cards have.
_POINTER_GEMM = GemmTile(rows=128, columns=128, depth=128, warps=4, stages=3)
AMPERE = Tuning(False, torch.float16, _POINTER_GEMM, AttentionTile(queries=128, keys=64, warps=8, stages=3))
ADA = Tuning(False, torch.float8_e4m3fn, _POINTER_GEMM, AttentionTile(queries=128, keys=64, warps=8, stages=3))
HOPPER = Tuning(
    True,
    torch.float8_e4m3fn,
    GemmTile(rows=128, columns=256, depth=128, warps=8, stages=4),
    AttentionTile(queries=64, keys=128, warps=4, stages=2, max_registers=168),  # three programs a multiprocessor
)


def tuning_for(generation: int) -> Tuning:
    """`generation` is the compute capability as in sm_86. Blackwell takes Ada's loops, which an H100 can test."""
    if generation < 89:
        return AMPERE  # no FP8: Triton refuses even to load one
    return HOPPER if generation == 90 else ADA


def generation_of(device: torch.device) -> int:
    """The generation that Triton will compile for, which its own variable can override."""
    if override := os.environ.get("TRITON_OVERRIDE_ARCH"):
        return int(override.removeprefix("sm"))
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Triton launches on the current device, whichever device its tensors are on. A caller's autocast would
    round the sums that torch operations keep in fp32."""
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with current, torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def available_bytes(device: torch.device) -> int:
    """What torch could still allocate on a CUDA device, within any cap on this process."""
    free, total = torch.cuda.mem_get_info(device)
    ceiling = min(free + torch.cuda.memory_reserved(device), torch.cuda.get_per_process_memory_fraction(device) * total)
    return int(ceiling) - torch.cuda.memory_allocated(device)


@cache
def multiprocessors(device: torch.device) -> int:
    """Under Triton's interpreter, any count above one exercises a persistent loop."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
