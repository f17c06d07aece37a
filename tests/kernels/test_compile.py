"""The real model's kernels, compiled for each GPU generation without one."""

import json
import subprocess
import sys

import pytest

SHARED_KB = {86: 99, 89: 99, 90: 227, 120: 99}


@pytest.mark.parametrize("generation", SHARED_KB)
def test_kernels_compile_to_the_intended_instructions(generation, elsewhere):
    command = [sys.executable, "-m", "quickdit.tests.support.compile_kernels", str(generation)]
    report = json.loads(subprocess.check_output(command, **elsewhere))
    assert report["compiled_for_other_lengths"] == 0
    assert len({kernel["name"] for kernel in report["kernels"]}) == 8
    for kernel in report["kernels"]:
        name, instructions = kernel["name"], " ".join(kernel["instructions"])
        assert kernel["shared"] <= SHARED_KB[generation] * 1024, name
        if "gemm" in name or name == "attention_kernel":
            assert "s32.s8.s8" in instructions, name
            assert ("cp.async.bulk.tensor" if generation == 90 else "cp.async.cg") in instructions, name
        if name == "attention_kernel":
            assert ("f16.f16" if generation == 86 else "e4m3.e4m3") in instructions
        if name != "attention_kernel" or generation == 90:  # elsewhere it spills a few registers, outside its loops
            assert kernel["stack"] == 0, name
