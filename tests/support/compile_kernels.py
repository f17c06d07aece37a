"""Compiles the kernels for a GPU that is not here, through their real launchers, and prints a report as JSON.

Runs as a process of its own, because Triton's interpreter, which the other tests use, is chosen at import.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from quickdit.kernels import gpu, operations
from quickdit.kernels.attention.grouped import attend_in_groups
from quickdit.kernels.gemm import Epilogue

WIDTH, HIDDEN, HEADS = 4096, 12288, 32


def launch_a_block(ops, rows, dtype=torch.bfloat16):
    """The real model's launches. The tensors are never touched."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    def linear(k, n, epilogue, modulation=None):
        out = empty(rows, n // 2 if epilogue is Epilogue.SWIGLU else n)
        gate = empty(n) if epilogue is Epilogue.ADD_GATED else None
        weight = empty(n, k, dtype=torch.int8), empty(n, dtype=torch.float32)
        ops.int8_gemm(*ops.rotate_quantize(empty(rows, k), modulation, 1e-6), *weight, out, epilogue, gate)
        return out

    q, k, v = linear(WIDTH, 3 * WIDTH, Epilogue.STORE, empty(WIDTH)).view(rows, 3, HEADS, 128).unbind(1)
    ops.norm_rope_(q, k, empty(128), empty(128), empty(rows, 64, 2, dtype=torch.float32), 1e-6)
    run = ops.quantize_keys(k, v)
    for prefix in (run, None):
        ops.attend(ops.quantize_queries(q, prefix, run), prefix, run, empty(rows, HEADS, 128))
    linear(WIDTH, WIDTH, Epilogue.ADD_GATED)
    linear(WIDTH, 2 * HIDDEN, Epilogue.SWIGLU, empty(WIDTH))
    linear(HIDDEN, WIDTH, Epilogue.ADD_GATED)


def launch_ltx(ops, rows):
    """What LTX and other models add: a bias, the files' order, a wider row, narrower heads, a batch and a mask."""
    for k in (2048, 16384):
        activations = ops.rotate_quantize(torch.empty(rows, k, dtype=torch.bfloat16), None, 0.0, True)
    weight, out = (torch.empty(WIDTH, k, dtype=torch.int8), torch.empty(WIDTH)), torch.empty(rows, WIDTH).bfloat16()
    ops.int8_gemm(*activations, *weight, out, Epilogue.BIASED, out[0])
    x = torch.empty(2, HEADS, rows, 64, dtype=torch.float16)
    attend_in_groups(ops, x, x, x, torch.ones(2, rows, dtype=torch.bool), None, None, False)


def compile_instead_of_launching(generation):
    """Returns a dict that gains each distinct kernel as it is compiled."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", generation, 32),
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    return compiled


def describe(kernel):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    instructions = re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|cp\.async)[\w.:]*", kernel.asm["ptx"])
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "instructions": sorted(set(instructions)),
    }


def main(generation):
    compiled, ops = compile_instead_of_launching(generation), operations.fused(gpu.tuning_for(generation))
    launch_a_block(ops, rows=4096)
    launch_ltx(ops, rows=4096)
    kernels = [describe(kernel) for kernel in compiled.values()]
    for rows in (1, 77, 128):
        launch_a_block(ops, rows)
        launch_ltx(ops, rows)
    print(json.dumps({"kernels": kernels, "compiled_for_other_lengths": len(compiled) - len(kernels)}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
