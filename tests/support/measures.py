"""What the tests and the benchmark measure alike."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

GIB = 2**30


def relative_error(result: Tensor, expected: Tensor) -> float:
    return ((result.double() - expected.double()).norm() / expected.double().norm()).item()


@contextmanager
def vram_cap(gib: float) -> Iterator[None]:
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(gib * GIB / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
