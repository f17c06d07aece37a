"""The real model's kernels, compiled for each GPU generation without one."""

import json
import subprocess
import sys

import pytest

SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
EVERYWHERE = {"rotate_quantize", "quantize_mxfp8", "expand_int4", "norm_rope"}
EVERYWHERE |= {"tile_statistics", "run_statistics", "quantize_keys", "quantize_queries"}
S4, S8, FP8, FP16 = "m16n8k64.row.col.s32.s4.s4", "s32.s8.s8", "f32.e4m3.e4m3", "f32.f16.f16"
AMPERE = {"pointer_gemm": [S8], "int4_gemm": [S4, "bf16.bf16"], "quantize_int4": [], "attention": [S8, FP16]}
# Each generation's other kernels, with the instructions that their variants have between them.
KERNELS = {
    80: AMPERE,
    86: AMPERE,
    89: AMPERE | {"pointer_gemm": [S8, FP8], "fold_exponents": [], "attention": [S8, FP8]},
    90: {
        "hopper_gemm": ["wgmma", S8, "multicast"],
        "descriptor_gemm": ["wgmma", FP8],
        "attention": ["wgmma", S8, FP8],
        "expand_low_rank": ["bf16.bf16"],
        "fold_exponents": [],
        "quantize_fp8": [],
    },
    100: {
        "pointer_gemm": ["tcgen05.mma.cta_group::1.kind::i8"],
        "block_scaled_gemm": ["tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale"],
        "attention": ["kind::i8", "kind::f8f6f4"],
        "expand_low_rank": ["kind::f16"],
    },
    120: {
        "pointer_gemm": [S8],
        "block_scaled_gemm": ["mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale"],
        "attention": [S8, FP8],
        "expand_low_rank": ["bf16.bf16"],
    },
}


@pytest.fixture(scope="module", params=SHARED_KB)
def compiled(request, elsewhere):
    command = [sys.executable, "-m", "quickdit.tests.support.compile_kernels", str(request.param)]
    return request.param, json.loads(subprocess.check_output(command, **elsewhere))


def test_kernels_fit_do_not_spill_and_have_the_intended_instructions(compiled):
    (generation, report), instructions = compiled, {}
    for kernel in report["kernels"]:
        name, its = kernel["name"].removesuffix("_kernel"), " ".join(kernel["instructions"])
        assert kernel["shared"] <= SHARED_KB[generation] * 1024, name
        assert kernel["stack"] == 0, name
        if "gemm" in name or name == "attention":
            assert "mma" in its, name
            assert ("cp.async.bulk.tensor" if generation == 90 else "cp.async.cg") in its, name
        instructions[name] = f"{instructions.get(name, '')} {its}"
    assert instructions.keys() == EVERYWHERE | KERNELS[generation].keys()
    for name, intended in KERNELS[generation].items():
        assert [instruction for instruction in intended if instruction not in instructions[name]] == [], name


def test_the_self_check_compiles_the_very_variants_that_a_model_runs(compiled):
    assert compiled[1]["unchecked"] == ["norm_rope_kernel"]


def test_another_length_compiles_nothing(compiled):
    assert compiled[1]["compiled_for_other_lengths"] == []
