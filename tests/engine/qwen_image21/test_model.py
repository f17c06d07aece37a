import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from quickdit.engine import load
from quickdit.engine.formats import PRECISIONS
from quickdit.engine.qwen_image21 import block
from quickdit.engine.qwen_image21.attention import Attending, attend_within_prefix
from quickdit.engine.qwen_image21.block import run_block_
from quickdit.engine.qwen_image21.layout import Segment, rope_table
from quickdit.engine.qwen_image21.loading import load_denoiser
from quickdit.engine.qwen_image21.model import Model
from quickdit.kernels.operations import fused, twins
from quickdit.tests.support.devices import DEVICE, every_tuning, randn
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.oracle import CONTEXT_DIM, diffusers_model
from quickdit.tests.support.written_out import written_out


@pytest.fixture
def denoiser(checkpoint):
    return load_denoiser(checkpoint, device=DEVICE)


def job(batch=1, target=(3, 5)):
    torch.manual_seed(1)
    return randn(batch, 7, CONTEXT_DIM), randn(batch, 64, 5, 4), randn(batch, 64, *target), torch.rand(batch)


def run(model, context, reference, latent, sigma):
    return model.step(model.prefill(context, latent.shape[2:], [reference], [3]), latent, sigma)


@every_tuning
def test_the_model_on_kernels_equals_the_model_on_twins(denoiser, tuning):
    results = []
    for operations in (fused, twins):
        denoiser.ops = operations(tuning)
        results.append(run(Model(denoiser), *job(target=(11, 13))))
    assert relative_error(*results) < 0.02  # tipped roundings spread, so this is of the order of int8's own error


@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_row_has_the_bits_of_its_solo_run(checkpoint, precision):
    model, batch = load(checkpoint, precision, device=DEVICE), job(batch=3)
    together = run(model, *batch)
    for row in range(3):
        assert torch.equal(together[row], run(model, *(part[row : row + 1].clone() for part in batch))[0])


@pytest.mark.parametrize("target", [(1, 1), (3, 5), (45, 80), (63, 65)])
def test_int8_is_near_exact_at_any_size(checkpoint, target):
    int8, exact = (
        run(load(checkpoint, precision, device=DEVICE), *job(target=target)) for precision in ("int8", "exact")
    )
    assert int8.shape == (1, 64, *target)
    assert relative_error(int8, exact) < 0.04


def test_a_prefix_is_reusable_and_inputs_are_left_alone(denoiser):
    model, (context, reference, latent, sigma) = Model(denoiser), job()
    prefix = model.prefill(context, (3, 5), [reference], [3])
    first = model.step(prefix, latent, sigma)
    model.step(prefix, -latent, 1)
    assert torch.equal(model.step(prefix, latent, sigma), first)
    assert all(map(torch.equal, (context, reference, latent, sigma), job()))


def test_no_text_and_one_reference_for_a_whole_batch(denoiser):
    model, (context, reference, latent, sigma) = Model(denoiser), job(batch=2)
    shared, repeated = (model.prefill(context[:, :0], (3, 5), [r]) for r in (reference[:1], reference[[0, 0]]))
    assert torch.equal(model.step(shared, latent, sigma), model.step(repeated, latent, sigma))


@pytest.mark.parametrize(
    "precision, bound", [("int8", 0.05), ("mxfp8", 0.15), ("int4", 0.3), ("int4-a4", 0.45), ("nvfp4", 0.4)]
)
def test_activations_beyond_fp16_stay_finite_and_right(weights, saved, precision, bound):
    for key in weights:
        if key.endswith(("img_in.weight", "to_v.weight", "proj.weight")):
            weights[key] *= 2.0**17
    path = saved(weights)
    ours, exact = (run(load(path, p, device=DEVICE), *job()) for p in (precision, "exact"))
    assert relative_error(ours, exact) < bound


def test_the_block_gives_each_span_its_own_modulation(denoiser):
    """Causal text, so that the leading rows do not depend on the later ones."""
    outer, weights, x = denoiser.weights.fetch(0), denoiser.weights.fetch(1), randn(9, 256, dtype=denoiser.dtype)
    early, late = (outer.modulate(outer.embed_time(torch.tensor(sigma)))[0] for sigma in (0.0, 0.7))
    positions = torch.arange(9.0)[:, None].expand(-1, 3)
    text = [Segment(positions, text=torch.arange(9))]

    def attend(projections):
        return attend_within_prefix(denoiser.ops, Attending("exact"), text, 0, *projections.as_floats_(denoiser.ops))

    mixed, all_early = x.clone(), x.clone()
    run_block_(
        denoiser.ops, mixed, weights, [(slice(0, 4), early), (slice(4, 9), late)], rope_table(positions, DEVICE), attend
    )
    run_block_(denoiser.ops, all_early, weights, [(slice(0, 9), early)], rope_table(positions, DEVICE), attend)
    assert torch.equal(mixed[:4], all_early[:4])
    assert relative_error(mixed[4:], all_early[4:]) > 0.1


@pytest.mark.parametrize("lengths", [(0, 150, 0, 70, 3), (5, 150, 6, 129, 0)], ids=["reference first", "text first"])
def test_in_8_bits_a_reference_sees_itself_and_all_before_it_and_text_stays_exact(denoiser, lengths):
    """`lengths` alternate text and references."""
    segments = [
        Segment(torch.zeros(n, 3), reference=i // 2) if i % 2 else Segment(torch.zeros(n, 3), text=torch.arange(n))
        for i, n in enumerate(lengths)
        if n
    ]
    owner = torch.arange(5).repeat_interleave(torch.tensor(lengths)).to(DEVICE)
    is_text, (q, k, v) = owner % 2 == 0, randn(3, len(owner), 2, 128)
    sees = (owner[:, None] >= owner).tril() | (owner[:, None] == owner) & ~is_text
    expected = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), sees).transpose(0, 1)
    out = attend_within_prefix(denoiser.ops, Attending("8bit"), segments, 0, q, k, v)
    assert relative_error(out[is_text], expected[is_text]) < 1e-5
    assert 0.005 < relative_error(out[~is_text], expected[~is_text]) < 0.023


def test_bf16_rounds_the_timestep_as_comfyui_does(checkpoint):
    # 1000 * 0.6012 = 601.2 -> 600 in bf16, and 0.6 -> 0.6015625. So does 0.5985; 0.6021 -> 604 -> 0.60546875.
    outer = load_denoiser(checkpoint, device="cpu", dtype=torch.bfloat16).weights.fetch(0)
    low, middle, high = (outer.embed_time(torch.tensor(sigma)) for sigma in (0.5985, 0.6012, 0.6021))
    assert torch.equal(low, middle)
    assert not torch.equal(middle, high)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_row_chunks_change_no_bit(checkpoint, precision, monkeypatch):
    model = load(checkpoint, precision, device=DEVICE)
    expected = run(model, *job())
    monkeypatch.setattr(block, "CHUNK_ROWS", 8)
    assert torch.equal(run(model, *job()), expected)


@pytest.mark.parametrize("side", [130, pytest.param(256, marks=pytest.mark.slow)], ids=["two chunks", "4096²"])
def test_every_chunk_of_a_large_picture_with_16_references_is_right(tmp_path, side):
    save_file((oracle := diffusers_model(heads=1, blocks=1)).state_dict(), tmp_path / "narrow.safetensors")
    model, tokens = load(tmp_path / "narrow.safetensors", "exact", dtype=torch.float32), [*range(0, side**2, 251), -1]
    context, latent = torch.randn(1, 7, CONTEXT_DIM), torch.randn(1, 64, side, side)
    references, slots = list(torch.randn(16, 1, 64, 5, 4)), [7] * 16
    velocity = model.step(model.prefill(context, (side, side), references), latent, 0.5)[0].flatten(1).cpu()
    expected = written_out(oracle, latent, 0.5, context, references, slots, tokens)
    torch.testing.assert_close(velocity[:, tokens], expected, rtol=1e-3, atol=1e-3)


def test_each_of_16_references_counts(denoiser):
    model, (context, _, latent, sigma), references = Model(denoiser), job(), randn(16, 1, 64, 2, 2)

    def velocity(negated):
        changed = [-x if index == negated else x for index, x in enumerate(references)]
        return model.step(model.prefill(context, (3, 5), changed), latent, sigma)

    assert min(relative_error(velocity(index), velocity(None)) for index in range(16)) > 0.01


REFERENCE, NOTHING = torch.zeros(2, 64, 2, 2), torch.zeros(())


@pytest.mark.parametrize(
    "change, message",
    [
        ({"context": torch.zeros(5, CONTEXT_DIM)}, "context must have shape [B, T, 48], but has [5, 48]"),
        ({"context": torch.zeros(2, 5, 3584)}, "but has [2, 5, 3584]. Is it from this model's text encoder?"),
        ({"context": torch.zeros(0, 5, CONTEXT_DIM)}, "context has an empty batch"),
        ({"context": None}, "context must be a tensor"),
        ({"target": (4, 0)}, "target must be the latent's (h, w), each at least 1, not (4, 0)"),
        ({"target": 4}, "target must be a sequence of integers, not 4"),
        ({"references": [REFERENCE, torch.zeros(2, 16, 2, 2)]}, "references[1] must have shape [B, 64, h, w]"),
        ({"references": [torch.zeros(3, 64, 2, 2)]}, "references[0] must be a batch of 1 or 2"),
        ({"references": [REFERENCE] * 17}, "17 references, and the model takes at most 16"),
        ({"references": [REFERENCE], "slots": [6]}, "slots[0] is 6, outside the text's 0 to 5"),
        ({"references": [REFERENCE], "slots": [-1]}, "slots[0] is -1"),
        ({"references": [REFERENCE], "slots": [1.5]}, "slots must be a sequence of integers"),
        ({"references": [REFERENCE] * 2, "slots": [3, 2]}, "slots[1] is 2 after 3"),
        ({"target": (363, 362)}, "131,406 tokens of 16 x 16 pixels in the picture, and the limit is 131,072"),
        ({"context": NOTHING.expand(1, 16385, CONTEXT_DIM)}, "16,385 tokens in the text, and the limit is 16,384"),
        ({"context": NOTHING.expand(10**9, 5, CONTEXT_DIM)}, "1,000,000,000 pictures, and the limit is 1,024"),
        ({"references": [NOTHING.expand(1, 64, 256, 256)] * 9}, "in the references, and the limit is 524,288"),
        ({"slots": [1]}, "1 slots for 0 references"),
        ({"mask": torch.ones(2, 4)}, "mask must have shape [2, 5], but has [2, 4]"),
        ({"mask": torch.full((2, 5), -torch.inf)}, "not additive"),
    ],
)
def test_prefill_names_bad_input(denoiser, change, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        Model(denoiser).prefill(**{"context": torch.zeros(2, 5, CONTEXT_DIM), "target": (2, 2)} | change)


@pytest.mark.parametrize(
    "shape, sigma, message",
    [
        ((2, 64, 3, 2), 0.5, "latent must have shape [2, 64, 2, 3], but has [2, 64, 3, 2]"),
        ((1, 64, 2, 3), 0.5, "latent must have shape [2, 64, 2, 3], but has [1, 64, 2, 3]"),
        ((2, 64, 2, 3), torch.ones(3), "sigma must have shape [2], but has [3]"),
        ((2, 64, 2, 3), 500, "sigma must be between 0 and 1, but is [500.0, 500.0]"),
        ((2, 64, 2, 3), torch.nan, "sigma must be between 0 and 1"),
    ],
)
def test_step_names_bad_input(denoiser, shape, sigma, message):
    model = Model(denoiser)
    with pytest.raises(ValueError, match=re.escape(message)):
        model.step(model.prefill(torch.ones(2, 5, CONTEXT_DIM), (2, 3)), torch.zeros(shape), sigma)


def test_another_models_prefix_is_refused(denoiser, checkpoint):
    prefix = load(checkpoint).prefill(torch.ones(1, 5, CONTEXT_DIM), (2, 2))
    with pytest.raises(ValueError, match="this model's prefill"):
        Model(denoiser).step(prefix, torch.zeros(1, 64, 2, 2), 0.5)


@pytest.mark.parametrize("which, name", [(0, "context"), (1, "references[0]"), (2, "latent")])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_input_is_named(denoiser, which, name, value):
    inputs = job()
    inputs[which].view(-1)[-1] = value
    with pytest.raises(FloatingPointError, match=re.escape(f"{name} holds NaN or infinity")):
        run(Model(denoiser), *inputs)


def test_masked_text_may_hold_anything(denoiser):
    model, (context, _, latent, sigma), mask = Model(denoiser), job(), torch.arange(7)[None] < 5
    expected = model.step(model.prefill(context, (3, 5), mask=mask), latent, sigma)
    context[:, 5:] = torch.nan
    assert torch.equal(model.step(model.prefill(context, (3, 5), mask=mask), latent, sigma), expected)


@pytest.mark.parametrize(
    "faulty_calls, message", [({1, 3}, "first in block 1, at attend"), ({1}, "not when repeated on the same inputs")]
)
def test_a_faulty_kernel_is_named_and_the_next_job_is_right(denoiser, faulty_calls, message):
    """The prefill attends once, as call -1."""
    expected, sound, calls = run(Model(denoiser), *job()), denoiser.ops, iter(range(-1, 99))

    def attend(*operands):
        sound.attend(*operands)
        if next(calls) in faulty_calls:
            operands[3][4, 1, 100] = torch.nan

    denoiser.ops = replace(sound, attend=attend)
    with pytest.raises(FloatingPointError, match=message):
        run(Model(denoiser), *job())
    assert torch.equal(run(Model(denoiser), *job()), expected)
