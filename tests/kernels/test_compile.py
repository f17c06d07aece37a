"""The real model's kernels, compiled for each GPU generation without one."""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
EVERYWHERE = {"rotate_quantize", "quantize_mxfp8", "expand_int4", "norm_rope", "key_statistics", "quantize_keys"}
S4, S8, U8, FP8 = "m16n8k64.row.col.s32.s4.s4", "s32.s8.s8", "s32.u8.s8", "f32.e4m3.e4m3"
ON_WARPS = {"warp_gemm": [S8], "attention": [S8, U8]}
NVFP4 = "m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3"
BRANCH = {"down_gemm": [S8], "quantize_four_bit": []}
AMPERE = ON_WARPS | BRANCH | {"four_bit_gemm": [S4, S8]}
# Each generation's other kernels, with the instructions that their variants have between them.
KERNELS = {
    80: AMPERE,
    86: AMPERE,
    89: AMPERE | {"warp_fp8_gemm": [FP8], "fold_exponents": []},
    90: {
        "hopper_gemm": ["wgmma", S8, "multicast"],
        "descriptor_gemm": ["wgmma", FP8],
        "attention": ["wgmma", S8, U8],
        "expand_low_rank": ["bf16.bf16"],
        "fold_exponents": [],
        "quantize_fp8": [],
    },
    100: ON_WARPS
    | {"block_scaled_gemm": ["tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale"], "expand_low_rank": ["kind::f16"]},
    120: ON_WARPS
    | BRANCH
    | {
        "four_bit_gemm": [NVFP4, S8],
        "block_scaled_gemm": ["mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale"],
        "expand_low_rank": ["bf16.bf16"],
    },
}
NVRTC_12 = Path(sys.prefix, "nvrtc-12")  # scripts/test.py puts it there
TARGETS = [pytest.param(x, marks=[pytest.mark.slow] * (x != (86, 13))) for x in product(SHARED_KB, (12, 13))]


@pytest.fixture(scope="module", params=TARGETS, ids=lambda x: f"sm_{x[0]}, NVRTC {x[1]}")
def compiled(request, elsewhere):
    generation, cuda = request.param
    command = [sys.executable, "-m", "quickdit.tests.support.compile_kernels", str(generation)]
    report = json.loads(subprocess.check_output(command + [NVRTC_12] * (cuda == 12), **elsewhere))
    assert report["nvrtc"][0] == cuda
    return generation, report


def test_kernels_fit_do_not_spill_and_have_the_intended_instructions(compiled):
    (generation, report), instructions = compiled, {}
    for kernel in report["kernels"]:
        name, its = kernel["name"].removesuffix("_kernel"), " ".join(kernel["instructions"])
        assert kernel["shared"] <= SHARED_KB[generation] * 1024, name
        assert kernel["stack"] == 0, name
        if name in ("hopper_gemm", "attention"):  # a compiler that doubts our registers waits after every product
            assert kernel["waits_a_product"] <= 0.5, name
        if "gemm" in name or name == "attention":
            assert "mma" in its, name
            assert ("cp.async.bulk" if generation == 90 else "cp.async.cg") in its, name
        instructions[name] = f"{instructions.get(name, '')} {its}"
    assert instructions.keys() == EVERYWHERE | KERNELS[generation].keys()
    for name, intended in KERNELS[generation].items():
        assert [instruction for instruction in intended if instruction not in instructions[name]] == [], name


def test_every_product_in_the_main_loops_of_int8_and_attention_is_integer(compiled):
    kernels = [x for x in compiled[1]["kernels"] if x["name"].startswith(("warp_gemm", "hopper_gemm", "attention"))]
    products = {instruction for kernel in kernels for instruction in kernel["instructions"] if "mma" in instruction}
    assert (
        products and [instruction for instruction in products if S8 not in instruction and U8 not in instruction] == []
    )


def test_the_self_check_compiles_the_very_variants_that_a_model_runs(compiled):
    assert compiled[1]["unchecked"] == []


@pytest.mark.slow
@pytest.mark.parametrize("generation", [86, 89, 120])
def test_no_kernel_spills_at_any_familys_widths(generation, elsewhere):
    command = [sys.executable, "-m", "quickdit.tests.support.compile_families", str(generation)]
    report = json.loads(subprocess.check_output(command, **elsewhere))
    others = {"rotate_quantize", "expand_int4", "key_statistics", "quantize_keys"}
    others |= {86: set(), 89: {"quantize_fp8"}, 120: {"quantize_mxfp8"}}[generation]
    assert {name.removesuffix("_kernel") for name, _, _ in report} == others | KERNELS[generation].keys()
    assert [kernel for kernel in report if kernel[-1]] == []


def test_another_length_compiles_nothing(compiled):
    assert compiled[1]["compiled_for_other_lengths"] == []
