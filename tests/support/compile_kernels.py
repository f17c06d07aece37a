"""Compiles the kernels for a GPU that is not here, through their real launchers, and prints a report as JSON.

Runs as a process of its own, because Triton's interpreter, which the other tests use, is chosen at import.
"""

import ctypes
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from quickdit.engine.formats import QUANTIZED, BlockFp8, CodebookInt4, LowRankInt4, Nvfp4, RotatedInt8
from quickdit.engine.formats.precision import Rows
from quickdit.engine.qwen_image21.config import Config
from quickdit.engine.selection import attention_checks
from quickdit.engine.single_layers import use_of
from quickdit.kernels import gpu, operations
from quickdit.kernels.attention.grouped import attend_in_groups
from quickdit.kernels.common import nvrtc, triton_launcher
from quickdit.kernels.common.four_bit import RANK
from quickdit.kernels.gemm import Epilogue, hopper
from quickdit.kernels.rope import NormRope
from quickdit.kernels.selfcheck import Check, attention_check, fault_of, rope_check

WIDTH, HIDDEN, HEADS = 4096, 12288, 32
CPU = torch.device("cpu")


def empty(*shape, dtype=torch.bfloat16):
    """The kernels never touch these."""
    return torch.empty(shape, dtype=dtype)


def empty_weight(kind, n, k):
    def raw(columns):
        return empty(n, columns, dtype=torch.uint8)

    def low_rank(finer_scales):
        return raw(RANK + k // 2), scale, finer_scales, empty(RANK, k, dtype=torch.int8), scale[:1], True

    scale = empty(n, dtype=torch.float32)
    return {
        RotatedInt8: lambda: RotatedInt8(raw(k).view(torch.int8), scale),
        BlockFp8: lambda: BlockFp8(raw(k), raw(k // 32)),
        CodebookInt4: lambda: CodebookInt4(raw(k // 2), raw(k // 16), raw(64).view(torch.float32), scale),
        LowRankInt4: lambda: LowRankInt4(*low_rank(scale)),
        Nvfp4: lambda: Nvfp4(*low_rank(raw(k // 16))),
    }[kind]()


def formats_of(tuning):
    return [kind for kind in QUANTIZED.values() if kind.runs_as(tuning, False, "")[0] is kind]


def launch_a_block(ops, rows):
    """The real model's launches. Its weights have more rows, which no kernel is compiled for."""
    for kind in formats_of(ops.tuning):
        for k, epilogue in [
            (WIDTH, Epilogue.STORE),
            (WIDTH, Epilogue.SWIGLU),
            *((k, Epilogue.ADD_GATED) for k in (WIDTH, HIDDEN)),
        ]:
            modulation, gate = (None, empty(512)) if epilogue is Epilogue.ADD_GATED else (empty(k), None)
            out = empty(rows, 256 if epilogue is Epilogue.SWIGLU else 512)
            empty_weight(kind, 512, k).arrange(ops, epilogue).apply(
                ops, Rows(empty(rows, k), modulation, 1e-6), out, gate
            )
    q, k, v = empty(rows, 3, HEADS, 128).unbind(1)
    rope = NormRope(empty(128), empty(rows, 64, 2, dtype=torch.float32), 1e-6)
    ops.norm_rope_(q, rope)
    for norm_rope in (rope, None):
        keys = ops.quantize_keys(k, v, norm_rope)
        for prefix in (keys, None):
            ops.attend(q, prefix, keys, empty(rows, HEADS, 128), norm_rope)


def launch_others(ops, rows):
    """What LTX and other callers add: a bias, the files' order, wider rows, narrower heads, a batch and a mask."""
    for kind in formats_of(ops.tuning):
        for k in (2048, 16384):
            empty_weight(kind, 512, k).multiply(ops, empty(rows, k), empty(rows, 512), empty(512))
    x = empty(2, HEADS, rows, 64, dtype=torch.float16)
    attend_in_groups(ops, x, x, x, torch.ones(2, rows, dtype=torch.bool), None, None, False)
    codes, scale = empty(rows, WIDTH, dtype=torch.float8_e4m3fn), empty(512, dtype=torch.float32)
    ops.quantize_mxfp8(empty(rows, WIDTH), None, 0.0, codes, empty(512, dtype=torch.uint8))
    if ops.tuning.has_fp8 and not ops.tuning.block_scaled:  # mxfp8_gemm
        b = ops.fold_exponents(
            *empty_weight(BlockFp8, 512, WIDTH).map(lambda x: x.view(codes.dtype) if x.shape[1] == WIDTH else x)
        )
        operations.fused(replace(ops.tuning, short_sums=True)).fp8_gemm(
            codes, scale, *b, empty(rows, 512), Epilogue.STORE
        )


def launch_the_self_check(ops):
    uses = [*Config().uses, *(use_of(512, k, True) for k in (2048, 16384))]
    checks = [c for kind in formats_of(ops.tuning) for c in kind.checks(ops.tuning, torch.bfloat16, uses)]
    checks += [
        *attention_checks(torch.bfloat16, True),
        rope_check(torch.bfloat16),
        attention_check(torch.float16, 64, masked=True),
    ]
    checks += [Check("quantize_mxfp8", torch.bfloat16, width=256)]  # as MXFP8Tensor does
    for check in checks:
        fault_of(ops, CPU, check)
    if ops.tuning.has_fp8 and not ops.tuning.block_scaled:
        fault_of(operations.fused(replace(ops.tuning, short_sums=True)), CPU, Check("fp8_gemm", torch.bfloat16))


def compile_instead_of_launching(generation):
    """Returns a dict that gains each distinct kernel as it is compiled."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", generation, 32),
    )
    triton.runtime.driver.set_active(driver)  # for the one kernel that Triton launches itself
    compiled, ptx_of, run = {}, {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    def build_triton(*arguments, build=triton_launcher.build):
        built = build(*arguments)
        assert not (built.metadata.global_scratch_size or built.metadata.profile_scratch_size)
        ptx_of[built.asm["cubin"]] = built.asm["ptx"]
        return built

    def build_cuda(*arguments, build=nvrtc.build):
        ptx_of[build(*arguments)] = build(*arguments, "PTX").decode()
        return build(*arguments)

    class Function:
        def __init__(self, code, name, _threads, shared_bytes, _device):
            self.name, self.metadata = name, SimpleNamespace(shared=shared_bytes)
            self.asm = {"cubin": code, "ptx": ptx_of[code]}
            compiled[code, name] = self

        def launch(self, _grid, arguments):
            assert list(map(ctypes.sizeof, arguments)) == parameter_sizes(self.asm["ptx"], self.name), self.name

    triton.JITFunction.run, hopper.tensor_map = compile_only, lambda *_: (ctypes.c_char * 128)()
    triton_launcher.build, nvrtc.build, triton_launcher.driver.Function = build_triton, build_cuda, Function
    torch.cuda.get_device_capability = lambda device: divmod(generation, 10)
    return compiled


def parameter_sizes(ptx, name):
    found = re.findall(rf"\.param (?:\.align \d+ )?\.[bfsu](\d+) [^,]*?{name}_param_\d+(?:\[(\d+)\])?", ptx)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def _read_by(tool, option, kernel):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        return subprocess.check_output([tool.path, option, cubin], text=True)


def spilled_bytes(kernel):
    return max(map(int, re.findall(r"STACK:(\d+)", _read_by(triton.knobs.nvidia.cuobjdump, "-res-usage", kernel))))


def name_of(kernel):
    return "warp_fp8_gemm" if kernel.name == "warp_gemm_kernel" and "e4m3" in kernel.asm["ptx"] else kernel.name


def describe(kernel):
    ptx = kernel.asm["ptx"]
    code = _read_by(triton.knobs.nvidia.nvdisasm, "-c", kernel) if "wgmma" in ptx else ""
    pattern = r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|cp\.async)[\w.:]*"
    # Before its loops, attention rotates its queries, once, in bf16.
    loop = ptx[ptx.index('"nounroll"') :] if kernel.name == "attention_kernel" else ptx
    return {
        "name": name_of(kernel),
        "shared": kernel.metadata.shared,
        "stack": spilled_bytes(kernel),
        "instructions": sorted(set(re.findall(pattern, loop))),
        "waits_a_product": code.count("WARPGROUP.DEPBAR") / max(1, code.count("GMMA")),
    }


def main(generation, other_nvrtc=None):
    if other_nvrtc:
        sys.path.append(other_nvrtc)
        torch.version.cuda = "12.8"
    compiled, ops = compile_instead_of_launching(generation), operations.fused(gpu.tuning_for(generation))

    def compiled_by(*launches):
        before = len(compiled)
        for launch in launches:
            launch(ops)
        return [kernel.name for kernel in list(compiled.values())[before:]]

    def jobs_of(*lengths):
        return [partial(launch, rows=rows) for rows in lengths for launch in (launch_a_block, launch_others)]

    compiled_by(launch_the_self_check)
    report = {"unchecked": compiled_by(*jobs_of(256)), "compiled_for_other_lengths": compiled_by(*jobs_of(1, 77, 128))}
    print(
        json.dumps(report | {"nvrtc": nvrtc.version(), "kernels": [describe(kernel) for kernel in compiled.values()]})
    )


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
