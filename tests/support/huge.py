"""Huge tensors and grids, of which only the far end counts. On the CPU the rest costs neither RAM nor time."""

import faulthandler
import mmap
import multiprocessing
import resource
import signal
import sys

import torch
from torch.overrides import TorchFunctionMode
from triton.runtime.interpreter import interpreter_builder

from quickdit.kernels.common import triton_launcher
from quickdit.kernels.gemm import warp
from quickdit.tests.support.cuda_on_cpu import OnCpu
from quickdit.tests.support.devices import DEVICE

MAP_NORESERVE = 0x4000
MANY_BYTES, MANY_BLOCKS, LAST_BLOCKS = 2**28, 1024, 4
FALSE, PATIENCE = 3, 300  # an exit code that no exception gives; seconds


def untouched(count, dtype):
    if DEVICE.type == "cuda":
        return torch.zeros(count * dtype.itemsize, dtype=torch.uint8, device=DEVICE).view(dtype)
    pages = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=dtype)


def spread(x, stride, axis=0):
    """A copy whose entries along `axis` are `stride` apart."""
    strides = list(torch.empty_like(x.narrow(axis, 0, 1), memory_format=torch.contiguous_format).stride())
    strides[axis] = stride
    return untouched((x.shape[axis] - 1) * stride + x.numel(), x.dtype).as_strided(x.shape, strides).copy_(x)


def after(x, rows):
    """That many rows of zeros, and then x."""
    whole = untouched((rows + len(x)) * x[0].numel(), x.dtype).view(-1, *x.shape[1:])
    whole[rows:] = x
    return whole


class _UntouchedOutputs(TorchFunctionMode):
    """The system would refuse a launcher more than there is RAM."""

    def __torch_function__(self, function, _types, arguments=(), named=None):
        named = named or {}
        if function in (torch.empty, torch.empty_like, torch.Tensor.new_empty):
            wanted = function(*arguments, **named | {"device": "meta"})
            if wanted.nbytes > MANY_BYTES:
                return untouched(wanted.numel(), wanted.dtype).view(wanted.shape)
        return function(*arguments, **named)


def _run_only_last_blocks():
    def first_of(blocks):
        return blocks - LAST_BLOCKS if blocks > MANY_BLOCKS else 0

    def launch_in_triton(kernel, grid, *positional, **named):
        firsts = [first_of(size) for size in (*grid, 1, 1)[:3]]

        def set_grid_idx(*index):
            interpreter_builder.grid_idx = tuple(map(sum, zip(firsts, index, strict=True)))

        interpreter_builder.set_grid_idx = set_grid_idx
        kernel[tuple(size - first_of(size) for size in grid)](*positional, **named)

    launch = OnCpu.launch
    OnCpu.launch = lambda self, grid, arguments: launch(self, grid, arguments, first_of(*grid))
    triton_launcher.launch = launch_in_triton
    warp.multiprocessors = lambda _: 2**31  # a block for each tile, or the last blocks would walk through them all


def holds(check):
    """`check()`. On the CPU it runs in a child, since a wrapped offset may write anywhere, and a crash is False."""
    if DEVICE.type == "cuda":
        try:
            return check()
        finally:
            torch.cuda.empty_cache()

    def in_child():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE)
        _run_only_last_blocks()
        with _UntouchedOutputs():
            sys.exit(0 if check() else FALSE)

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    if child.exitcode not in (0, FALSE, -signal.SIGSEGV, -signal.SIGBUS):
        raise RuntimeError(f"the check gave no answer, and ended with {child.exitcode}: see its stderr")
    return child.exitcode == 0
