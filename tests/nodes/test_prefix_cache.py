import json
import re

import pytest
import torch

from quickdit.tests.support.small_jobs import EDIT, graph, unload
from quickdit.tests.support.workflows import node, through

SEGMENT = 2 * 2 * 128 * 128  # about what one block keeps of a short prefix: two heads of keys and values, in one tile


def cached(device, dtype="default", **options):
    return through(graph(**options), "StandInCache", device=device, dtype=dtype)


def limited(job, **limits):
    return through(job, "StandInLimits", limits=json.dumps(limits))


def evicted(job):
    job["evict"], job["save"]["inputs"]["samples"] = node("StandInEvict", samples=["sampler", 0]), ["evict", 0]
    return job


def with_prompt(job, seed):
    return job | {"positive": node("StandInTextEncode", **job["positive"]["inputs"] | {"seed": seed})}


def run_counting(comfyui, job):
    """The result, and how many prompts were prefilled: each has q and k in two blocks."""
    result = comfyui.run(through(job, "StandInPatch", kind="log rows"))
    return result, sum(rows != "36" for rows in re.findall(r"RoPE on (\d+) rows", result.log)) // 4


def measured(comfyui):
    job = graph()
    measure = node("StandInMeasure", model=["model", 0], run=job["positive"]["inputs"]["run"])
    return json.loads(re.search(r"measured (.*)", comfyui.run({"model": job["model"], "measure": measure}).log)[1])


@pytest.fixture(autouse=True)
def empty_cache(comfyui):
    unload(comfyui, graph())


@pytest.mark.parametrize("lengths", [(9, 9, 9), (9, 14, 6)])
@pytest.mark.parametrize("precision", ["int8", "exact"])
def test_prompts_in_any_order_equal_the_cache_turned_off(comfyui, lengths, precision):
    options = [{"text": length, "steps": 2, "precision": precision, **EDIT} for length in lengths]
    expected = [comfyui.run(with_prompt(cached("off", **options[i]), i)).latent() for i in range(3)]
    runs = [(i, *run_counting(comfyui, with_prompt(graph(**options[i]), i))) for i in (0, 1, 1, 0, 2, 0)]
    assert all(torch.equal(result.latent(), expected[i]) for i, result, _ in runs)
    assert [prefills for *_, prefills in runs] == [1, 1, 0, 0, 1, 0]


def test_a_new_seed_sampler_or_batch_does_no_prefill_even_after_an_eviction(comfyui):
    assert run_counting(comfyui, graph(cfg=4.0, batch=2, **EDIT))[1] == 2
    before, job = measured(comfyui), graph(seed=1, steps=3, cfg=4.0, **EDIT)
    assert before["size"] == before["loaded"] > 3.9e6 + before["resident"] > 3.9e6 + 4 * SEGMENT * 0.7
    job["sampler"]["inputs"]["sampler_name"] = "heun"
    assert run_counting(comfyui, evicted(job))[1] == 0
    after = measured(comfyui)
    assert (after["loaded"], after["resident"], after["cache"]) == (0, 0, before["cache"])
    result, prefills = run_counting(comfyui, graph(seed=2, **EDIT))
    assert prefills == 0
    assert measured(comfyui)["resident"] == before["resident"] // 2
    assert torch.equal(result.latent(), comfyui.run(cached("off", seed=2, **EDIT)).latent())


@pytest.mark.parametrize("is_evicted", [False, True])
def test_free_drops_it(comfyui, is_evicted):
    job = evicted(graph()) if is_evicted else graph()
    comfyui.run(job)
    assert measured(comfyui)["cache"]
    unload(comfyui, job)
    assert measured(comfyui)["cache"] == 0


def test_in_ram_it_stays_within_its_budget_when_jobs_finish_or_are_interrupted(comfyui):
    budget, expected = 5 * SEGMENT, comfyui.run(cached("off")).latent()
    for seed in (3, 4, 5, 6):
        job = with_prompt(limited(cached("cpu", cfg=4.0, steps=1000 if seed % 2 else 2), budget=budget), seed)
        assert comfyui.run(job, interrupt_at=("sampler", 1) if seed % 2 else None).interrupted == bool(seed % 2)
        figures = measured(comfyui)
        assert (figures["resident"], 0 < figures["cache"] <= budget) == (0, True)
    result = comfyui.run(cached("cpu"))
    assert torch.equal(result.latent(), expected)
    assert not result.warnings
    unload(comfyui, graph())
    assert measured(comfyui)["cache"] == 0


def test_a_job_larger_than_the_budget_prefills_once_and_leaves_nothing(comfyui):
    assert run_counting(comfyui, limited(graph(cfg=4.0), budget=100))[1] == 2
    assert measured(comfyui)["cache"] == 0


@pytest.mark.parametrize("limits, notice", [({}, "short of VRAM"), ({"ram": 0}, "together cannot hold it")])
def test_ten_references_and_too_little_memory_give_the_same_picture_and_one_notice(comfyui, limits, notice):
    options = {"references": [[4, 5]] * 10, "cfg": 4.0}
    result = comfyui.run(limited(graph(**options), vram=SEGMENT, **limits))
    assert [notice in text for text in result.warnings] == [True]
    assert torch.equal(result.latent(), comfyui.run(graph(**options)).latent())


@pytest.mark.parametrize("dtype, attention, notices", [("int8", "8bit", 0), ("int4", "8bit", 1), ("int8", "exact", 1)])
def test_a_dtype_that_cannot_be_matched_gets_one_notice(comfyui, dtype, attention, notices):
    assert len(comfyui.run(cached("auto", dtype, attention=attention)).warnings) == notices


@pytest.mark.parametrize("kind, message", [("raise", "a planted fault"), ("nan in prefill", "prompt cache gave NaN")])
def test_a_fault_in_prefill_leaves_nothing_in_it(comfyui, kind, message):
    assert message in comfyui.run(through(graph(), "StandInPatch", kind=kind)).error
    assert measured(comfyui)["cache"] == 0
    assert torch.equal(comfyui.run(graph()).latent(), comfyui.run(cached("off")).latent())


def test_after_running_out_of_memory_the_next_job_is_right(comfyui):
    expected = comfyui.run(graph(**EDIT)).latent()
    assert "memory" in comfyui.run(through(graph(**EDIT), "StandInPatch", kind="out of memory")).error
    assert torch.equal(comfyui.run(graph(**EDIT)).latent(), expected)
