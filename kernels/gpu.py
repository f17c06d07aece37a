"""What each GPU generation offers, and the tiles that suit it.

Tiles come from this table and never from timing at run time, so the same inputs always give the same bits.
"""

import math
import os
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache

import torch

OLDEST_GENERATION = 80  # the kernels need Ampere's asynchronous copies, and its bf16
# Hopper's FP8 sum drops what is under 2^-13 of it. That costs 0.3% for a layer, whose products have both signs. When
# all have one sign it is 0.6% of 512 products, 3% of 2,048 and 22% of 12,288.
LONG_SUM = 4096


@dataclass(frozen=True)
class Tuning:
    hopper: bool = False  # products run on warpgroups, fed by the copy engine. Others run on warps
    has_fp8: bool = True  # before RTX 40, Triton refuses even to load one
    fast_fp8: bool = False  # as fast as INT8
    short_sums: bool = False  # for FP8 operands that are not a layer's, and may all have one sign. A quarter slower
    block_scaled_stages: int = 0  # of the MXFP8 GEMM's pipeline; none where the tensor cores apply no exponents
    int4: bool = False  # in the tensor cores, and not only emulated
    nvfp4: bool = False  # as a warp's instruction. B200 has another, which we have no kernel for
    min_tokens: int = 3072  # the fewest queries and keys at which 8-bit attention clearly gained, in the RTX race

    @property
    def block_scaled(self) -> bool:
        return self.block_scaled_stages > 0


# By compute capability, as in sm_86. Consumer cards have 99 KB of shared memory.
TUNINGS = {
    80: Tuning(has_fp8=False, int4=True),
    86: Tuning(has_fp8=False, int4=True),
    89: Tuning(int4=True),
    90: Tuning(hopper=True, fast_fp8=True, min_tokens=6144),
    100: Tuning(fast_fp8=True, block_scaled_stages=4, min_tokens=8192),
    120: Tuning(fast_fp8=True, block_scaled_stages=3, nvfp4=True),
}
CPU = replace(TUNINGS[90], int4=True, nvfp4=True, min_tokens=8192)  # the twins compute every precision as named


@cache
def tuning_for(generation: int) -> Tuning:
    """A generation without a table takes the last before it in its family, as sm_121 takes sm_120's. Without one, it
    takes a table that asks nothing special of it."""
    family = [known for known in TUNINGS if known // 10 == generation // 10 and known <= generation]
    return TUNINGS[max(family)] if family else Tuning()


def generation_of(device: torch.device) -> int:
    """The generation whose kernels run. Triton's variable makes a newer GPU run an older one's, ours too."""
    if override := os.environ.get("TRITON_OVERRIDE_ARCH"):
        return int(override.removeprefix("sm"))
    return _capability(device)


@cache
def _capability(device: torch.device) -> int:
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


@cache
def driver_version() -> str:
    try:
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=20).partition("\n")[0].strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown, as nvidia-smi does not run"


def has_lost_context(device: torch.device) -> bool:
    """After a kernel's bad access, or a reset by the system, every call to CUDA fails until the process ends."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


def running_on(device: torch.device) -> AbstractContextManager[None]:
    """A kernel launches on the current device, whichever device its tensors are on. A caller's autocast would
    round the sums that torch operations keep in fp32."""
    is_current = (kind := device.type) != "cuda" or device.index == torch.cuda.current_device()
    is_ready = is_current and not torch.is_grad_enabled() and not torch.is_autocast_enabled(kind)
    return nullcontext() if is_ready else _switched_to(device)  # which takes as long as a launch


@contextmanager
def _switched_to(device: torch.device) -> Iterator[None]:
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with current, torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def available_bytes(device: torch.device) -> int:
    """What torch could still allocate on a CUDA device, within any cap on this process."""
    free, total = torch.cuda.mem_get_info(device)
    ceiling = min(free + torch.cuda.memory_reserved(device), torch.cuda.get_per_process_memory_fraction(device) * total)
    return int(ceiling) - torch.cuda.memory_allocated(device)


def usable_bytes(device: torch.device) -> float:
    """The available bytes without the gaps between tensors, which torch cannot join for a larger one."""
    if device.type != "cuda":
        return math.inf
    return available_bytes(device) - torch.cuda.memory_stats(device).get("inactive_split_bytes.all.current", 0)


@cache
def multiprocessors(device: torch.device) -> int:
    """In the tests' emulation, any count above one exercises a persistent loop."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
