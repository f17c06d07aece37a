"""Faults are planted around sound kernels, as a broken driver or binary would have them."""

from dataclasses import replace

import pytest
import torch

from quickdit.engine.formats import QUANTIZED
from quickdit.kernels import gpu, quantized_attention
from quickdit.kernels.attention import grouped
from quickdit.kernels.common.four_bit import RANK
from quickdit.kernels.common.nibbles import unpack
from quickdit.kernels.fp8.exponents import unswizzle
from quickdit.kernels.gemm import Epilogue
from quickdit.kernels.operations import DECLARED, PROBES, fused, operations_for, twins
from quickdit.kernels.rope import NormRope
from quickdit.kernels.selfcheck import Check, KernelFault, Use, attention_check, fault_of, rope_check
from quickdit.tests.support.devices import DEVICE, every_path, every_tuning, randn
from quickdit.tests.support.emulated_nvfp4 import EMULATED, with_instruction

SOUND = (
    operations_for(DEVICE)
    if DEVICE.type == "cpu"
    else fused(replace(gpu.tuning_for(gpu.generation_of(DEVICE)), int4=True))
)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], device=DEVICE)


def fault_with(kernel, operation, planted, epilogue=Epilogue.STORE):
    sound = getattr(SOUND, operation)
    ops = replace(SOUND, **{operation: lambda *operands: planted(sound, *operands)})
    return fault_of(
        ops,
        DEVICE,
        Check(
            kernel,
            torch.bfloat16,
            epilogue,
            {"attention": 128, "quantize_int4": 512, "quantize_nvfp4": 512}.get(kernel, 0),
        ),
    )


def swapped(packed):
    return packed << 4 | packed >> 4


def codes_swapped(codes):
    return torch.cat([codes[:, :RANK], swapped(codes[:, RANK:])], 1)


def with_factors(rows, change):
    rows.factors.copy_(change(rows.factors.clone()))
    return rows


def without_branch(codes):
    return torch.cat([codes[:, :RANK] * 0, codes[:, RANK:]], 1)


@every_path
def test_sound_kernels_pass(precision, tuning):
    epilogues = list(Epilogue) if DEVICE.type == "cuda" else [Epilogue.SWIGLU]  # the interpreter is slow
    uses = [Use(epilogue, 768, ragged=True) for epilogue in epilogues] + [Use(Epilogue.SWIGLU, 4096, True, ragged=True)]
    uses += [Use(Epilogue.SWIGLU, width, False, True, True) for width in (2048, 12288, 16384)]
    for check in QUANTIZED[precision].checks(tuning, torch.bfloat16, uses):
        assert fault_of(fused(tuning), DEVICE, check) is None
        assert fault_of(twins(tuning), DEVICE, check) is None


@pytest.mark.parametrize("kernel", ["int8_gemm", "int4_gemm", "nvfp4_gemm"])
def test_a_single_layers_answers_fit_float16(kernel):
    assert fault_of(twins(gpu.CPU), DEVICE, Check(kernel, torch.float16, Epilogue.BIASED)) is None


@every_tuning
@pytest.mark.parametrize("dtype, head_dim, masked", [(torch.bfloat16, 128, False), (torch.float16, 64, True)])
def test_sound_attention_passes(tuning, dtype, head_dim, masked):
    checks = attention_check(dtype, head_dim, masked, rope=not masked), attention_check(dtype, head_dim, masked)
    assert [fault_of(fused(tuning), DEVICE, check) for check in (*checks, rope_check(dtype, head_dim))] == [None] * 3


def test_int4_read_as_e2m1_is_named_with_the_kernel_the_gpu_and_both_values():
    def as_e2m1(_sound, a, b, scale, out, *_finish):
        rows = E2M1[unpack(a.codes[:, RANK:]).long()] * a.scales()[:, 1:].repeat_interleave(256, 1)
        out.copy_(rows @ E2M1[unpack(b[:, RANK:]).long()].T * scale)

    assert fault_with("int4_gemm", "int4_gemm", as_e2m1) == (
        f"the kernel int4_gemm (bfloat16, store) failed its self-check on {gpu.name_of(DEVICE)}: for 64 products of 1, "
        "at [0, 0]: expected 64, found 16. So it reads INT4 as E2M1"
    )


@pytest.mark.parametrize(
    "kernel, planted, named",
    [
        ("expand_int4", lambda sound, p, s, c: sound(p, s, E2M1.expand_as(c).contiguous()), "INT4 as E2M1"),
        ("expand_int4", lambda sound, p, *rest: sound(swapped(p), *rest), "288, found 192. So it has swapped nibbles"),
        ("expand_int4", lambda sound, p, s, c: sound(p, s.roll(1, 1), c), "wrong scale layout"),
        ("expand_low_rank", lambda sound, p, *rest: sound(codes_swapped(p), *rest), "swapped nibbles"),
        ("expand_low_rank", lambda sound, p, *rest: sound(without_branch(p), *rest), "drops the low-rank branch"),
        ("int4_gemm", lambda sound, a, b, *rest: sound(a, codes_swapped(b), *rest), "swapped nibbles"),
        ("int4_gemm", lambda sound, a, *rest: sound(with_factors(a, lambda x: x.flip(1)), *rest), "wrong scale layout"),
        ("int4_gemm", lambda sound, a, b, s, *rest: sound(a, b, s * 16, *rest), "every result is 16 times"),
        ("int4_gemm", lambda sound, a, b, *rest: sound(a, without_branch(b), *rest), "drops the low-rank branch"),
        ("nvfp4_gemm", lambda sound, a, b, *rest: sound(a, without_branch(b), *rest), "drops the low-rank branch"),
        ("int8_gemm", lambda sound, a, s, *rest: sound(a, s / 2, *rest), "wrong scale: every result is 0.5 times"),
        ("int8_gemm", lambda sound, a, s, *rest: sound(a, s.flip(0), *rest), "wrong scale layout"),
        ("int8_gemm", lambda sound, a, s, b, *rest: sound(a, s, b.abs(), *rest), "drops signs"),
        ("int8_gemm", lambda sound, a, *rest: sound(a[:, :512].repeat(1, 2) * (a != 0), *rest), "stage of its pipe"),
        ("int8_gemm", lambda sound, a, s, *rest: sound(a, s * torch.nan, *rest), "found nan. So it gives NaN"),
        ("fp8_gemm", lambda sound, *operands: None, "leaves results unwritten"),
        ("fp8_gemm", lambda sound, *operands: 1 / 0, "could not run (ZeroDivisionError"),
        ("int8_gemm", lambda sound, a, *rest: sound(a[:1].repeat(len(a), 1), *rest), "data for another's"),
        ("int4_gemm", lambda sound, a, b, *rest: sound(a, b.roll(1, 0), *rest), "data for another's"),
        ("expand_int4", lambda sound, p, s, c: sound(p, s, c[:1]), "data for another's"),
        (
            "block_scaled_gemm",
            lambda sound, a, s, b, t, *rest: sound(a, s, b, unswizzle(t, slice(0, 256), 32).flatten(), *rest),
            "wrong scale layout",
        ),
    ],
)
def test_a_planted_fault_is_named(kernel, planted, named):
    if kernel in ("fp8_gemm", "block_scaled_gemm") and not SOUND.tuning.has_fp8:
        pytest.skip("needs a GPU with FP8")
    assert named in fault_with(kernel, kernel, planted)


@pytest.mark.parametrize("epilogue", list(Epilogue)[1:])
def test_a_fault_of_one_epilogue_is_caught(epilogue):
    def planted(sound, a, a_scale, b, b_scale, out, epilogue, vector):
        sound(a, a_scale, b, b_scale.roll(64), out, epilogue, None if vector is None else vector.flip(0))

    assert f"(bfloat16, {epilogue.name.lower()}) failed" in fault_with("int8_gemm", "int8_gemm", planted, epilogue)


@pytest.mark.parametrize("kernel", ["quantize_int4", "quantize_nvfp4"])
@pytest.mark.parametrize(
    "change",
    [
        lambda rows: replace(rows, codes=codes_swapped(rows.codes)),
        lambda rows: replace(rows, codes=without_branch(rows.codes)),
        lambda rows: with_factors(rows, lambda x: x.roll(1, 1)),
    ],
)
def test_a_fault_of_a_quantizer_is_caught(kernel, change):
    assert "512 wide) failed" in fault_with(kernel, kernel, lambda sound, *x: change(sound(*x)))


@pytest.mark.parametrize(
    "right, wrong, named",
    [
        (
            "half ? b1 : b0;",
            "(half ? b1 : b0) << 4 & 0xF0F0F0F0 | (half ? b1 : b0) >> 4 & 0x0F0F0F0F;",
            "swapped nibbles",
        ),
        ("4 * quad() + B_LANE", "4 * quad()", "from a wrong lane"),
        ("4 * quad() + 1)", "4 * quad() + 2)", "from a wrong lane"),
        ("byte << 20) * 0x1p120f", "byte << 23)", "wrong scale type"),
        ("0xC8643210u", "0xECA86420u", "reads E2M1 as INT4"),
        ("2 * half + lane_in_quad() / 2", "half + lane_in_quad() / 2 * 2", "wrong scale layout"),
    ],
)
def test_an_nvfp4_instruction_that_differs_from_the_manual_is_named(tmp_path, right, wrong, named):
    """The real kernel runs around it."""
    (header := tmp_path / EMULATED.name).write_text(EMULATED.read_text().replace(right, wrong))
    with with_instruction(header):
        assert named in fault_of(replace(fused(gpu.TUNINGS[120])), DEVICE, Check("nvfp4_gemm", torch.bfloat16))


def test_a_kernel_without_questions_gets_no_verdict():
    with pytest.raises(ValueError, match="no questions for the kernel 'expand_int6'"):
        fault_of(SOUND, DEVICE, Check("expand_int6"))


@pytest.mark.parametrize("operation", DECLARED)
def test_some_probe_calls_every_operation(operation):
    ops = replace(twins(gpu.CPU), **{operation: lambda *_: 1 / 0})
    faults = (
        fault_of(ops, torch.device("cpu"), Check(kernel, torch.float32, width=256 >> (kernel == "attention")))
        for kernel in PROBES
    )
    assert any("ZeroDivisionError" in fault for fault in faults if fault)


def reordered(segment):
    return replace(segment, values=segment.values.roll(2, -1))


@pytest.mark.parametrize(
    "planted, named",
    [
        (lambda sound, q, p, t, out, r: sound(q, p, t, out) or out[-1, 1, 9].fill_(torch.nan), "So it gives NaN"),
        (lambda sound, q, p, t, out, r: sound(q, p, t, out) or out.mul_(2), "expected 4, found 8. So it applies a"),
        (
            lambda sound, q, p, t, *rest: sound(q, p, replace(t, value_scale=t.value_scale.flip(0)), *rest),
            "scale layout",
        ),
        (lambda sound, q, *rest: sound(q.roll(1, 0), *rest), "one query"),
        (lambda sound, q, p, *rest: sound(q, None, *rest), "expected 7, found 4. So it joins cached and new"),
        (lambda sound, q, p, t, *rest: sound(q, p, reordered(t), *rest), "expected 4, found"),
    ],
)
def test_a_fault_of_attention_is_named(planted, named):
    assert named in fault_with("attention", "attend", planted)


ROPE_FAULTS = {
    "angles negated": lambda rope: rope._replace(table=rope.table * rope.table.new_tensor([1, -1])),
    "the next token's angles": lambda rope: rope._replace(table=rope.table.roll(1, 0)),
    "the next channel's weight": lambda rope: rope._replace(weight=rope.weight.roll(1)),
}


@pytest.mark.parametrize("spoil", ROPE_FAULTS.values(), ids=ROPE_FAULTS)
@pytest.mark.parametrize("operation", ["norm_rope_", "quantize_keys", "attend"])
def test_a_fault_of_rope_is_caught_in_each_kernel_that_has_it(operation, spoil):
    def planted(*operands):
        return getattr(SOUND, operation)(*(spoil(x) if isinstance(x, NormRope) else x for x in operands))

    check = rope_check(torch.bfloat16) if operation == "norm_rope_" else attention_check(torch.bfloat16, rope=True)
    assert fault_of(SOUND, DEVICE, check) is None
    assert ": expected " in fault_of(replace(SOUND, **{operation: planted}), DEVICE, check)


def test_a_kernel_is_checked_once_and_before_its_first_use(monkeypatch):
    calls, x = [], randn(1, 1, 7, 64)
    ops = replace(SOUND, attend=lambda queries, *_: calls.append(len(queries)))
    monkeypatch.setattr(grouped, "operations_for", lambda device: ops)
    for _ in range(2):
        with pytest.raises(KernelFault, match=r"attention \(float32, 64 wide\) failed"):
            quantized_attention(x, x, x)
    assert calls == [130] * 4


def test_running_out_of_memory_is_no_verdict():
    def once(*operands):
        if not failed:
            failed.append(True)
            raise torch.OutOfMemoryError
        SOUND.int8_gemm(*operands)

    failed, ops, check = [], replace(SOUND, int8_gemm=once), Check("int8_gemm", torch.float32)
    with pytest.raises(torch.OutOfMemoryError):
        fault_of(ops, DEVICE, check)
    assert fault_of(ops, DEVICE, check) is None
