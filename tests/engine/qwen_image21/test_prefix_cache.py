"""Whatever came before, a job has the bits of a fresh model."""

import math
import random
from dataclasses import replace
from itertools import count

import pytest
import torch

from quickdit.engine.qwen_image21.attention import Attending
from quickdit.engine.qwen_image21.inputs import Prompt, split_prompts
from quickdit.engine.qwen_image21.loading import load_denoiser
from quickdit.engine.qwen_image21.model import Model
from quickdit.engine.qwen_image21.prefix_cache import MOST_ENTRIES, PrefixCache
from quickdit.engine.qwen_image21.uncached import WholeSequence
from quickdit.tests.support.devices import DEVICE, randn
from quickdit.tests.support.oracle import CONTEXT_DIM

LAYER, SIGMA, EIGHT_BIT = "transformer_blocks.0.attn.to_k", torch.tensor(0.5), Attending("8bit")
LORAS = [{}, {LAYER: lambda weight: weight * 0.9}, {LAYER: lambda weight: weight * 0.8}, {"img_in": torch.neg}]


def carry_on():
    pass


def prompt():
    torch.manual_seed(0)
    return Prompt(randn(5, CONTEXT_DIM), torch.ones(5, dtype=torch.bool), tuple(randn(2, 64, 2, 3)), (1, 2), (4, 4))


def variations():
    """Each differs from the first in one thing."""
    a, pixel, token = prompt(), prompt(), prompt()
    pixel.references[1][63, 1, 1] += 0.5
    token.context[4, 0] += 0.5
    changes = [
        {"context": a.context[:4], "mask": a.mask[:4]},
        {"mask": torch.arange(5) != 3},
        {"references": a.references[::-1]},
        {"references": tuple(x.view(64, 3, 2) for x in a.references)},
        {"references": a.references[:1], "slots": (1,)},
        {"references": (), "slots": ()},
        {"slots": (1, 3)},
        {"target": (4, 5)},
    ]
    return [a, pixel, token, *(replace(a, **change) for change in changes)]


def latent_for(prompt):
    return torch.linspace(-2, 2, 64 * math.prod(prompt.target)).view(64, *prompt.target).sin()


def step(denoiser, cache, prompt, attending=EIGHT_BIT, vram=math.inf, on_block=carry_on):
    prefix = cache.prefix_for(prompt, attending, lambda: vram - cache.resident_bytes, on_block)
    return denoiser.step(prefix, latent_for(prompt), SIGMA, attending, on_block)


def edited(denoiser, edits):
    denoiser.weights.set_edits(edits)
    denoiser.weights.complete(denoiser.ops)
    return denoiser


@pytest.fixture
def denoiser(checkpoint):
    return load_denoiser(checkpoint, device=DEVICE)


def test_one_changed_thing_is_another_entry_and_equals_no_cache(denoiser):
    cache = PrefixCache(denoiser)
    for other in variations() + variations():
        uncached = WholeSequence(denoiser, [other], SIGMA[None], lambda _: EIGHT_BIT).velocity(
            latent_for(other)[None], carry_on
        )
        assert torch.equal(step(denoiser, cache, other), uncached[0])
    assert cache.prefills == len(variations())


def test_another_size_shares_an_entry_unless_a_reference_sees_its_parity(denoiser):
    cache, plain = PrefixCache(denoiser), replace(prompt(), references=(), slots=())
    for other in (prompt(), replace(prompt(), target=(2, 6)), plain, replace(plain, target=(3, 5))):
        assert torch.equal(step(denoiser, cache, other), step(denoiser, PrefixCache(denoiser), other))
    assert cache.prefills == 2


def test_a_tensor_changed_in_place_is_another_prompt(denoiser):
    cache, a = PrefixCache(denoiser), prompt()
    before = step(denoiser, cache, a)
    a.references[1][63, 1, 1] += 0.5
    assert not torch.equal(step(denoiser, cache, a), before)


def test_the_least_recently_used_goes_first_from_vram_and_then_altogether(denoiser):
    cache, (a, b, c, *_) = PrefixCache(denoiser), variations()
    step(denoiser, cache, a)
    one, cache.budget = cache.resident_bytes, 2.5 * cache.nbytes
    for other in (b, a, c):
        cache.end_job()
        step(denoiser, cache, other, vram=1.5 * one)
    assert [bool(cache.find(other, EIGHT_BIT)) for other in (a, b, c)] == [True, False, True]
    assert [cache.find(other, EIGHT_BIT).key_segments.resident_bytes for other in (a, c)] == [0, one]


def test_prompts_that_change_on_every_step_do_not_pile_up(denoiser):
    cache, a = PrefixCache(denoiser), prompt()
    for _ in range(2 * MOST_ENTRIES):
        cache.next_step()
        a.context[0, 0] += 1
        step(denoiser, cache, a)
    assert cache.nbytes == MOST_ENTRIES * cache.find(a, EIGHT_BIT).nbytes


@pytest.mark.parametrize("seed, precision", list(enumerate(["int8", "exact", "mxfp8", "int4", "int4-a4", "nvfp4"])))
def test_any_sequence_of_prompts_loras_evictions_and_interrupts_gives_a_fresh_models_bits(checkpoint, seed, precision):
    def opened():
        return load_denoiser(checkpoint, precision, device=DEVICE)

    chance, denoiser, prompts = random.Random(seed), opened(), variations()
    cache, fresh, lora, steps = PrefixCache(denoiser, budget=8e5), [edited(opened(), edits) for edits in LORAS], 0, 0
    for _ in range(120):
        action = chance.choices(["step", "interrupt", "lora", "evict", "end"], [10, 3, 1, 3, 4])[0]
        other, attending = (
            chance.choice(prompts[: chance.choice([2, 99])]),
            Attending(chance.choice(["8bit"] * 3 + ["exact"])),
        )
        vram = chance.choice([0, 2e5, 4e5, math.inf])
        if action == "step":
            expected = step(fresh[lora], PrefixCache(fresh[lora]), other, attending)
            assert torch.equal(step(denoiser, cache, other, attending, vram), expected)
            steps += 1
        elif action == "interrupt":
            blocks = count(-chance.randrange(2))
            with pytest.raises(ZeroDivisionError):
                step(denoiser, cache, other, attending, vram, lambda blocks=blocks: 1 / next(blocks))
        elif action == "lora":
            edited(denoiser, LORAS[lora := chance.randrange(len(LORAS))])
        elif action == "evict":
            denoiser.weights.fit(chance.choice([0, 0.99, 1]) * denoiser.weights.nbytes)
            cache.fit(vram)
            assert cache.resident_bytes <= vram
        else:
            cache.end_job()
            assert cache.nbytes <= cache.budget
    assert 0 < cache.prefills < steps


def test_under_auto_a_block_without_the_files_8_bit_hint_attends_exactly(weights, saved):
    hint = torch.tensor(list(b'{"attention": "comfy_kitchen_int8"}'), dtype=torch.uint8)
    path, blocks = saved(weights | {"transformer_blocks.0.attn.comfy_attention.config": hint}), []
    context, references, latent = torch.randn(1, 5, CONTEXT_DIM), [torch.randn(1, 64, 2, 2)], torch.randn(1, 64, 3, 4)
    for attention, in_8_bits in (("auto", 1), ("8bit", 2)):
        denoiser = load_denoiser(path, "int8", attention, "cpu")
        attend = denoiser.ops.attend
        denoiser.ops = replace(denoiser.ops, attend=lambda *x, attend=attend: blocks.append(attend(*x)))
        prefix = (model := Model(denoiser)).prefill(context, (3, 4), references)
        blocks.clear()
        cached = model.step(prefix, latent, 0.5)
        assert len(blocks) == in_8_bits and ("exact in block 1" in repr(model)) == (attention == "auto")
        segments = prefix._rows[0].key_segments
        assert sum(segments.fetch(block).nbytes for block in range(2)) == pytest.approx(segments.nbytes, rel=0.02)
        prompts = split_prompts(denoiser.config, context, (3, 4), references, [], None)
        whole = WholeSequence(denoiser, prompts, torch.tensor([0.5]), lambda _: Attending("8bit"))
        assert torch.equal(whole.velocity(latent, lambda: None), cached)
