import json
import re

import pytest
import torch

from quickdit.tests.support.devices import needs_gpu
from quickdit.tests.support.ltx_jobs import ltx_graph
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.small_jobs import described, graph
from quickdit.tests.support.workflows import node, through

pytestmark = pytest.mark.usefixtures("ltx_files")


def attend(comfyui, call, **inputs):
    """The error against ComfyUI's attention, the reasons for passing the call on, and whether the other node got it."""
    other = through(ltx_graph(stock=True), "StandInOtherOverride")
    job = described(through(other, "QuickDiTAttention", **{"min_tokens": 64} | inputs))
    model = job["report"]["inputs"]["model"]
    if isinstance(call, str):
        job["report"] = node("StandInAttendAs", model=model, family=call)
    else:
        job["report"] = node("StandInAttend", model=model, call=json.dumps(call))
    result = comfyui.run(job)
    assert result.error is None
    error, reasons = re.search(r"error (\S+), passed on for (.*)", result.log).groups()
    return float(error), reasons, "the other override is called" in result.log


@pytest.mark.parametrize(
    "call",
    [
        {},
        {"head_dim": 128, "skip_reshape": True, "scale": 0.05},
        {"skip_reshape": True, "skip_output_reshape": True},
        {"skip_output_reshape": True, "mask": "bool"},
        {"mask": "additive"},
        {"mask": "shared"},
        {"mask": "expanded"},
        pytest.param({"queries": 200_000}, marks=needs_gpu),  # so large that it asks what memory is free
    ],
    ids=str,
)
def test_calls_that_it_takes(comfyui, call):
    error, reasons, passed_on = attend(comfyui, call)
    assert 0.005 < error < 0.045
    assert (reasons, passed_on) == ("[]", False)


@pytest.mark.parametrize(
    "call, reason",
    [
        ({"mask": "causal"}, "more than padding"),
        ({"mask": "by head"}, "more than padding"),
        ({"mask": "soft"}, "more than padding"),
        ({"mask": "nothing kept"}, "more than padding"),
        ({"head_dim": 40}, "heads of 40"),
        ({"queries": 63}, "below min_tokens"),
        ({"low_precision_attention": False}, "full precision"),
        ({"key_heads": 1, "enable_gqa": True}, "unequal shapes"),
        ({"window": 5}, "unknown option window"),
    ],
    ids=str,
)
def test_the_other_calls_go_to_the_attention_that_was_there(comfyui, call, reason):
    error, reasons, passed_on = attend(comfyui, call)
    assert (error, passed_on) == (0, True)
    assert reason in reasons


@pytest.mark.parametrize("family", ["MiniMax H3", "Z-Image", "Wan", "Krea 2", "Flux", "Qwen-Image"])
def test_it_takes_the_main_call_of_each_familys_own_module(comfyui, family):
    error, reasons, passed_on = attend(comfyui, family)
    assert 0 < error < 0.03
    assert (reasons, passed_on) == ("[]", False)


@pytest.mark.parametrize(
    "min_tokens, of_the_gpu, reasons",
    [
        (0, 70, []),
        (0, 71, ["were below min_tokens, which is 71 on this GPU"]),
        (70, 71, []),
        (71, 1, ["were below min_tokens"]),
    ],
)
def test_only_a_min_tokens_of_0_takes_the_gpus_value(comfyui, min_tokens, of_the_gpu, reasons):
    assert attend(comfyui, {"queries": 70, "gpu_min_tokens": of_the_gpu}, min_tokens=min_tokens)[1] == str(reasons)


def sampled_through(comfyui, *nodes):
    """The result, and the counts in what it shows."""
    job = ltx_graph(stock=True)
    for class_type, inputs in nodes:
        job = through(job, class_type, **inputs)
    result = comfyui.run(job)
    assert result.error is None
    return result, re.sub(" on [^;]*(?=;)", "", " ".join(result.shown))


OURS, OURS_FOR_ALL = ("QuickDiTAttention", {"min_tokens": 20}), ("QuickDiTAttention", {"min_tokens": 1})
CHAINING, SIMPLE = (("StandInSparseAttention", {"declines_to": to}) for to in ("previous", "original"))


@pytest.mark.parametrize(
    "nodes",
    [(OURS, CHAINING), (OURS, SIMPLE), (CHAINING, OURS), (OURS_FOR_ALL, CHAINING, OURS), (OURS, SIMPLE, CHAINING)],
    ids=["chaining", "simple", "taking the slot back", "between two of ours", "two of them"],
)
def test_a_sparse_override_gets_its_calls_and_we_get_the_rest(comfyui, nodes):
    # Of six attentions in each of two blocks and two steps, two are self-attention, and two have the text's nine keys.
    result, counts = sampled_through(comfyui, *nodes)
    assert result.log.count("the sparse override takes a call") == 8
    first, *others = counts.removesuffix(".").split("; ")
    assert first == "QuickDiT ran 8 of 24 attention calls"
    assert sorted(others) == ["8 were below min_tokens", "8 were run by another node's attention"]


def test_an_override_that_the_later_one_replaced_stays_replaced(comfyui):
    result, counts = sampled_through(comfyui, ("StandInOtherOverride", {}), OURS, SIMPLE)
    assert "8 of 24" in counts
    assert "the other override is called" not in result.log


@pytest.mark.parametrize(
    "takes_containers, warning",
    [(False, "0 of 24 .*; 24 were run by another node's attention"), (True, "A later node replaced it")],
)
def test_a_later_backend_keeps_all_its_calls_and_the_sampler_says_so(comfyui, takes_containers, warning):
    backend = "StandInAttentionBackend", {"takes_containers": takes_containers}
    result, _ = sampled_through(comfyui, OURS, backend)
    assert result.log.count("the backend takes a call") == 24
    assert re.search(warning, " ".join(result.warnings))
    assert torch.equal(result.latent(), sampled_through(comfyui, backend)[0].latent())


def test_a_stock_model_samples_through_it_and_the_sampler_shows_the_count(comfyui):
    job = ltx_graph(stock=True)
    expected = comfyui.run(job).latent()
    twice = through(through(job, "QuickDiTAttention"), "QuickDiTAttention", min_tokens=20)
    result = comfyui.run(twice)
    assert 0 < relative_error(result.latent(), expected) < 0.03
    # Of six attentions in each of two blocks and two steps, two have the text's nine keys.
    (report,) = result.shown
    assert re.fullmatch("QuickDiT ran 16 of 24 attention calls on .*; 8 were below min_tokens.", report)
    assert torch.equal(comfyui.run(through(twice, "StandInOtherOverride")).latent(), result.latent())
    assert torch.equal(comfyui.run(ltx_graph(stock=True)).latent(), expected)


def test_on_our_own_qwen_image_the_calls_that_an_override_declines_follow_the_loaders_attention(comfyui):
    exact, eight_bit = (
        comfyui.run(through(graph(precision="exact", attention=attention), "StandInOtherOverride"))
        for attention in ("exact", "8bit")
    )
    assert "the other override is called" in eight_bit.log
    assert 1e-4 < relative_error(eight_bit.latent(), exact.latent()) < 0.03


def test_on_our_own_qwen_image_it_turns_8_bit_attention_on(comfyui):
    exact, eight_bit = (comfyui.run(graph(attention=attention)).latent() for attention in ("exact", "8bit"))
    assert torch.equal(comfyui.run(through(graph(attention="exact"), "QuickDiTAttention")).latent(), eight_bit)
    assert torch.equal(comfyui.run(graph(attention="exact")).latent(), exact)
    assert not torch.equal(exact, eight_bit)
