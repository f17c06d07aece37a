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


def attend(comfyui, call):
    """The error against ComfyUI's attention, the reasons for passing the call on, and whether the other node got it."""
    job = described(through(through(ltx_graph(stock=True), "StandInOtherOverride"), "QuickDiTAttention", min_tokens=64))
    job["report"] = node("StandInAttend", model=job["report"]["inputs"]["model"], call=json.dumps(call))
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


def test_a_stock_model_samples_through_it_and_the_sampler_shows_the_count(comfyui):
    job = ltx_graph(stock=True)
    expected = comfyui.run(job).latent()
    twice = through(through(job, "QuickDiTAttention"), "QuickDiTAttention", min_tokens=20)
    result = comfyui.run(twice)
    assert 0 < relative_error(result.latent(), expected) < 0.03
    # Of six attentions in each of two blocks and two steps, two have the text's nine keys.
    (report,) = result.shown
    assert re.fullmatch("QuickDiT ran 16 of 24 attention calls on .*; 8 were below min_tokens.", report)
    assert "No attention call reached" in comfyui.run(through(twice, "StandInOtherOverride")).shown[0]
    assert torch.equal(comfyui.run(ltx_graph(stock=True)).latent(), expected)


def test_on_our_own_qwen_image_it_turns_8_bit_attention_on(comfyui):
    exact, eight_bit = (comfyui.run(graph(attention=attention)).latent() for attention in ("exact", "8bit"))
    assert torch.equal(comfyui.run(through(graph(attention="exact"), "QuickDiTAttention")).latent(), eight_bit)
    assert torch.equal(comfyui.run(graph(attention="exact")).latent(), exact)
    assert not torch.equal(exact, eight_bit)
