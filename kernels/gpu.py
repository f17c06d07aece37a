"""What each GPU generation offers, and the tiles that suit it.

Tiles come from this table and never from timing at run time, so the same inputs always give the same bits.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache

import torch

OLDEST_GENERATION = 80  # Triton has no tensor-core path before Ampere
# Hopper's FP8 sum drops what is under 2^-13 of it. That costs 0.3% for a layer, whose products have both signs. When
# all have one sign it is 0.6% of 512 products, 3% of 2,048 and 22% of 12,288.
LONG_SUM = 4096


@dataclass(frozen=True)
class GemmTile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    turns_a_sum: int = 0  # after that many turns, an FP8 sum leaves the tensor core; see LONG_SUM


@dataclass(frozen=True)
class AttentionTile:
    queries: int
    keys: int  # also how many keys share a scale, and what a run is padded to
    warps: int
    stages: int
    max_registers: int | None = None


@dataclass(frozen=True)
class Tuning:
    gemm: GemmTile
    attention: AttentionTile
    fp8_gemm: GemmTile = GemmTile(rows=128, columns=128, depth=128, warps=8, stages=3)
    long_fp8_gemm: GemmTile | None = None  # in its place, past LONG_SUM
    has_fp8: bool = True  # before RTX 40, Triton refuses even to load one
    fast_fp8: bool = False  # as fast as INT8
    block_scaled: bool = False  # the tensor cores apply MXFP8's exponents themselves
    descriptors: bool = False  # load tiles through the copy engine (TMA) instead of pointers
    cuda_gemm: bool = False  # INT8 products run on `gemm/hopper.cu`. On an H100, Triton's loop takes a quarter longer
    int4_stages: int = 0  # of the INT4 GEMM's pipeline; none where INT4 is only emulated

    @property
    def value_dtype(self) -> torch.dtype:
        """How attention stores V."""
        return torch.float8_e4m3fn if self.has_fp8 else torch.float16


# These fit the 99 KB of shared memory that consumer cards have.
_GEMM = GemmTile(rows=128, columns=128, depth=128, warps=4, stages=3)
_FP16_ATTENTION = AttentionTile(queries=128, keys=64, warps=8, stages=3, max_registers=255)
_FP8_ATTENTION = replace(_FP16_ATTENTION, queries=64, warps=4)  # its second sum would spill from the larger tile
_HOPPER_GEMM = GemmTile(rows=128, columns=256, depth=128, warps=8, stages=4)
# By compute capability, as in sm_86. Blackwell takes the pointer loops, which an H100 can test.
TUNINGS = {
    80: Tuning(replace(_GEMM, stages=4), _FP16_ATTENTION, has_fp8=False, int4_stages=4),
    86: Tuning(_GEMM, _FP16_ATTENTION, has_fp8=False, int4_stages=2),
    89: Tuning(_GEMM, _FP8_ATTENTION, int4_stages=2),
    90: Tuning(
        _HOPPER_GEMM,
        AttentionTile(queries=64, keys=128, warps=4, stages=2, max_registers=168),  # three programs a multiprocessor
        fp8_gemm=_HOPPER_GEMM,
        long_fp8_gemm=replace(_HOPPER_GEMM, turns_a_sum=LONG_SUM // 128),  # a sixth slower, so not always
        fast_fp8=True,
        descriptors=True,
        cuda_gemm=True,
    ),
    100: Tuning(replace(_GEMM, warps=8, stages=4), _FP8_ATTENTION, fast_fp8=True, block_scaled=True),
    120: Tuning(_GEMM, _FP8_ATTENTION, fast_fp8=True, block_scaled=True),
}
CPU = replace(TUNINGS[90], int4_stages=1)  # the twins compute every precision as it is named


def tuning_for(generation: int) -> Tuning:
    """A generation without a table takes its family's, or else one that asks nothing special of it."""
    family = 86 if 86 < generation < 89 else 100 if 100 < generation < 110 else generation
    return TUNINGS.get(family) or Tuning(_GEMM, _FP8_ATTENTION, has_fp8=generation >= 89)


def with_short_sums(tuning: Tuning) -> Tuning:
    """For FP8 operands that are not a layer's, and may all have one sign. It is a quarter slower."""
    tile = GemmTile(rows=128, columns=128, depth=256, warps=8, stages=3, turns_a_sum=2)
    return replace(tuning, fp8_gemm=tile, long_fp8_gemm=None) if tuning.descriptors else tuning


def generation_of(device: torch.device) -> int:
    """The generation that Triton will compile for, which its own variable can override."""
    if override := os.environ.get("TRITON_OVERRIDE_ARCH"):
        return int(override.removeprefix("sm"))
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def resolve_device(name: torch.device | str | None) -> torch.device:
    """By default the current GPU, or the CPU. With an index, as a bare "cuda" follows whichever card is current."""
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name is None else name)
    except RuntimeError:
        raise ValueError(f"device must be one such as cpu, cuda or cuda:1, not {name!r}") from None
    if device.type != "cuda":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is '{device}', but torch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"the {device.type}"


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
