"""What the measurements share. Each gives a list of flat rows."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import Any

import torch
from torch import Tensor

from ..engine.log import in_one_line
from ..engine.qwen_image21.model import Prefix
from ..tests.support.measures import GIB

KERNEL_CACHES = ("HF_ASSETS_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")  # the last is NVRTC's own


def psnr_db(picture: Tensor, expected: Tensor) -> float:
    """Of values from 0 to 1. It is infinite for equal pictures."""
    return -10 * (picture - expected).square().mean().log10().item()


def fault_in_words(error: Exception) -> str:
    return "out of memory" if isinstance(error, torch.OutOfMemoryError) else in_one_line(error)


def with_peak(work: Callable[[], Any]) -> tuple[Any, int]:
    """Its result, and the most bytes of VRAM that it added."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return work(), torch.cuda.max_memory_allocated() - before


def used_vram_gib() -> float:
    """By all processes. A machine without a GPU uses none."""
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return (total - free) / GIB


def peak_ram_gib(process: int | str = "self") -> float | None:
    """Linux only. Unlike getrusage's, this peak does not start from the parent process's."""
    status = Path(f"/proc/{process}/status")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / GIB if status.exists() else None


def private_ram_gib(process: int | str = "self") -> float:
    """Linux only. It leaves out mapped files, whose pages the system can drop."""
    return int(Path(f"/proc/{process}/status").read_text().split("RssAnon:")[1].split()[0]) * 1024 / GIB


@contextmanager
def sampled_peak(read: Callable[[], float]) -> Iterator[list[float]]:
    """The list's one value is the most that `read` gave, asked every 10 ms."""
    peak, done = [read()], Event()

    def watch() -> None:
        while not done.wait(0.01):
            peak[0] = max(peak[0], read())

    with ThreadPoolExecutor() as pool:
        watching = pool.submit(watch)
        try:
            yield peak
        finally:
            done.set()
        watching.result()


def in_fresh_process(module: str, *arguments: object, **environment: str) -> Any:
    """What a module of this package prints last, as JSON."""
    command = [sys.executable, "-m", f"{__package__}.{module}", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as elsewhere:  # in the checkout, our `nodes` would shadow ComfyUI's
        output = subprocess.check_output(command, env=os.environ | environment, cwd=elsewhere)
    return json.loads(output.splitlines()[-1])


@contextmanager
def empty_kernel_cache() -> Iterator[dict[str, str]]:
    """The environment of a process that finds nothing compiled, whatever ran before it."""
    with tempfile.TemporaryDirectory() as folder:
        yield {name: f"{folder}/{name}" for name in KERNEL_CACHES}


def in_first_process(module: str, *arguments: object) -> Any:
    """As the first on a new machine."""
    with empty_kernel_cache() as environment:
        return in_fresh_process(module, *arguments, **environment)


def streamed_bytes(prefix: Prefix) -> int:
    """What each step against a job's prefix copies from RAM, of the weights and of the prefix."""
    return prefix._owner.weights.streamed_bytes + prefix._rows[0].key_segments.streamed_bytes
