"""diffusers, with the same change made through torch's hooks, says what each patch should give."""

import re
from contextlib import contextmanager

import pytest
import torch

from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.small_jobs import EDIT, graph, hooked, patched, sampled_by_diffusers
from quickdit.tests.support.workflows import through

BATCHED = {"cfg": 4.0, "batch": 2, **EDIT}
NINE_ONES = (torch.arange(256) < 9).float()


@contextmanager
def changed(oracle, kind):
    first = oracle.transformer_blocks[0]
    if kind == "add to the input":
        handles = [
            layer.register_forward_hook(lambda _, __, x: x + NINE_ONES) for layer in (oracle.img_in, oracle.txt_in)
        ]
    elif kind.startswith("no positions"):
        handles = [oracle.pos_embed.register_forward_hook(lambda _, __, turns: torch.ones_like(turns))]
    elif kind == "attn1_patch of one block":
        handles = [oracle.transformer_blocks[1].attn.to_v.register_forward_hook(lambda _, __, x: x / 2)]
    elif kind.startswith("halve"):
        handles = [b.attn.to_out[0].register_forward_hook(lambda _, __, x: x / 2) for b in oracle.transformer_blocks]
    elif kind == "own blocks":
        handles = []
    else:
        handles = [first.register_forward_hook(lambda _, __, x: x + NINE_ONES)]
    try:
        yield oracle
    finally:
        for handle in handles:
            handle.remove()


@pytest.mark.parametrize(
    "kind",
    [
        "add to the input",
        "no positions",
        "no positions in each block",
        "add after block 0",
        "add before block 1",
        "add in place of block 0",
        "halve attention",
        "halve each block's attention",
        "halve values",
        "no positions for q and k",
        "attn1_patch of one block",
    ],
)
def test_a_patch_changes_the_picture_as_it_would_in_diffusers(comfyui, oracle, kind):
    plain = comfyui.run(graph(precision="exact", **BATCHED)).latent()
    with changed(oracle, kind):
        expected = sampled_by_diffusers(oracle, **BATCHED)
    assert relative_error(plain, expected) > 0.02
    assert relative_error(comfyui.run(hooked(kind, precision="exact", **BATCHED)).latent(), expected) < 1e-3
    assert torch.equal(comfyui.run(graph(precision="exact", **BATCHED)).latent(), plain)
    assert relative_error(comfyui.run(hooked(kind, **BATCHED)).latent(), expected) < 0.08


@pytest.mark.parametrize(
    "first, second",
    [
        ("add to the input", "add to the input"),
        ("add after block 0", "add after block 0"),
        ("add in place of block 0", "add after block 0"),
        ("no positions", "own blocks"),
    ],
)
def test_two_patches_both_take_effect(comfyui, oracle, first, second):
    with changed(oracle, first), changed(oracle, second):
        expected = sampled_by_diffusers(oracle)
    result = comfyui.run(through(hooked(first, precision="exact"), "StandInHook", kind=second))
    assert relative_error(result.latent(), expected) < 1e-3


@pytest.mark.parametrize("attention, bound", [("exact", 1e-3), ("8bit", 0.05)])
def test_a_replacement_gets_all_that_a_block_of_its_own_needs(comfyui, oracle, attention, bound):
    result = comfyui.run(hooked("own blocks", precision="exact", attention=attention, **BATCHED))
    assert relative_error(result.latent(), sampled_by_diffusers(oracle, **BATCHED)) < bound


def test_a_replacement_sees_the_whole_batch_and_sequence(comfyui):
    result = comfyui.run(hooked("add in place of block 0", **BATCHED))
    # 9 + 8 + 16 tokens of prefix and 36 of target; two pictures with two prompts each, and the prefix's time.
    assert "block 0 of 2: {'img': [4, 69, 256], 'vec': [5, 256], 'pe': [1, 69, 1, 64, 2, 2]}, 33" in result.log
    assert ["A model patch turned the prompt cache off" in text for text in result.warnings] == [True]


@pytest.mark.parametrize("kind", ["nothing", "evict"])
@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_a_patch_that_changes_nothing_changes_no_bit(comfyui, kind, precision):
    jobs = hooked(kind, precision=precision, **BATCHED), graph(precision=precision, **BATCHED)
    patched, plain = map(comfyui.run, jobs)
    assert torch.equal(patched.latent(), plain.latent())
    assert "short of VRAM" not in patched.log


def test_an_override_keeps_the_prefix_for_one_job_and_the_last_node_wins(comfyui):
    for _ in range(2):
        result = comfyui.run(hooked("halve attention", cfg=4.0))
        calls = re.findall(r"override: block (\d), \[(\d)\], (\d+) queries", result.log)
        assert sorted(set(calls)) == sorted(
            [("0", side, "9") for side in "01"] + [(b, s, "36") for b in "01" for s in "01"]
        )
        assert len(calls) == 2 + 4 * 2 * 2
    assert ["replaces QuickDiT's 8-bit attention" in text for text in result.warnings] == [True]
    assert torch.equal(
        comfyui.run(through(hooked("halve attention"), "QuickDiTAttention")).latent(), comfyui.run(graph()).latent()
    )


def test_easycache_skips_steps_and_spoils_no_later_job(comfyui):
    job = graph(steps=12)
    cached = through(
        graph(steps=12), "EasyCache", reuse_threshold=1.0, start_percent=0.15, end_percent=0.95, verbose=False
    )
    expected, result = comfyui.run(job).latent(), comfyui.run(cached)
    assert int(re.search(r"skipped (\d+)/12", result.log)[1]) > 0
    assert not torch.equal(result.latent(), expected)
    assert torch.equal(comfyui.run(graph(steps=12)).latent(), expected)


def test_an_attn1_patch_sees_the_whole_batch_and_sequence(comfyui):
    log = comfyui.run(hooked("halve values", **BATCHED)).log
    assert "attn1_patch: [4, 2, 69, 128], [1, 1, 69, 64, 2, 2], [33, 69]" in log


def test_an_eviction_inside_a_patch_frees_the_blocks_and_leaves_one_copy(comfyui):
    result = comfyui.run(hooked("evict after the input", steps=1))
    assert "2 blocks freed, 0 bytes loaded; 0 more blocks than before" in result.log
    assert torch.equal(result.latent(), comfyui.run(graph(steps=1)).latent())


@pytest.mark.parametrize("kind, named", [("double block", "dit ('double_block', 0)"), ("control", "Apply ControlNet")])
def test_what_stock_ignores_is_ignored_with_a_notice(comfyui, kind, named):
    result = comfyui.run(patched(kind))
    assert torch.equal(result.latent(), comfyui.run(graph()).latent())
    assert ["Qwen-Image-2.1 ignores" in text and named in text for text in result.warnings] == [True]
