"""Removing any one 64-bit cast from a kernel makes a case of `test_offsets.py` fail."""

import linecache
import multiprocessing
import re
from functools import cache
from pathlib import Path

import pytest
from triton.runtime.interpreter import InterpretedFunction

from quickdit.kernels.common import cuda_launcher, nvrtc
from quickdit.kernels.operations import fused
from quickdit.tests.support.casts import CASTS
from quickdit.tests.support.cuda_on_cpu import OnCpu
from quickdit.tests.support.devices import DEVICE, TUNINGS
from quickdit.tests.support.huge import holds
from quickdit.tests.support.offset_cases import CASES

EXEMPT = {
    # It is under heads * tiles, which is the quantizer's grid, and so under 2^31. Both callers widen it.
    ("attention/format.cuh", "i64 first_tile(int head) const { return i64(head)"),
    # Nothing is computed from it: it is added to a pointer alone, which widens it anyway.
    ("gemm/tiles.py", "first, columns = n.to(tl.int64)"),
    # Not offsets, but Hopper's descriptors, which any product needs whole. Only an H100 runs these two files.
    ("common/hopper_instructions.cuh", "u64"),
    ("common/hopper_instructions.cuh", "1ull << 62"),
    ("gemm/hopper.cu", "u64 of_a = swizzled_operand("),
}
HEADERS = {path.name: path for path in nvrtc.KERNELS.rglob("*.cuh")}


def with_headers(path):
    return {path}.union(*(with_headers(HEADERS[name]) for name in re.findall(r'#include "(.+)"', path.read_text())))


def passes(name):
    """With Hopper's tuning where any will do, since on the CPU that runs every cast of the other."""
    InterpretedFunction.rewritten_fn.clear()
    return CASES[name].check(fused(TUNINGS[CASES[name].generation or 90]))


@cache
def files_run_by(name):
    """It also shows that the case passes while every cast is there."""
    answer = multiprocessing.SimpleQueue()

    def note_files():
        files, load = set(), cuda_launcher.load
        cuda_launcher.load = lambda kernel, device: files.update(with_headers(kernel.source)) or load(kernel, device)
        passed = passes(name)
        answer.put(files | {Path(function.__code__.co_filename) for function in InterpretedFunction.rewritten_fn})
        return passed

    assert holds(note_files), f"{name} fails as it is"
    return answer.get()


def passes_without(cast, name):
    before, edited = cast.path.read_text(), cast.source_without()

    def load(kernel, _device):
        is_edited = cast.path in with_headers(kernel.source)  # any other's build can be reused
        return OnCpu(kernel, lambda text: edited if is_edited and text == before else text)

    cuda_launcher.load = cache(load)
    # Triton's interpreter reads a function's source from here.
    linecache.cache[str(cast.path)] = len(edited), None, edited.splitlines(keepends=True), str(cast.path)
    return passes(name)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type == "cuda", reason="on a GPU, an offset that wraps ends the process")
@pytest.mark.parametrize("cast", [x for x in CASTS if not any(x.is_within(*place) for place in EXEMPT)], ids=str)
def test_some_case_fails_without_the_cast(cast):
    for name in CASES:
        if cast.path in files_run_by(name) and not holds(lambda name=name: passes_without(cast, name)):
            print(f"{cast} is needed by: {name}")
            return
    pytest.fail(f"no case needs the 64 bits at {cast}: add one to offset_cases.py")


def test_each_exemption_is_of_a_cast_that_is_still_there():
    assert [place for place in EXEMPT if not any(cast.is_within(*place) for cast in CASTS)] == []
