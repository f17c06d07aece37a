import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from quickdit.demo import MODEL_PATH, codec, prompts
from quickdit.demo.sampling import draw, schedule
from quickdit.engine import load
from quickdit.tests.support.demo_prompts import REQUESTS
from quickdit.tests.support.judge import describe, ink_of

STEPS = 12
SLOW_DRAWINGS = [("exact", None), ("int8", None), ("int4-a4", 10), ("nvfp4", 10)]  # the benchmark draws them all
both_precisions = pytest.mark.parametrize("precision", ["exact", "int8"])
a_few_or_all = pytest.mark.parametrize("few", [4, pytest.param(None, marks=pytest.mark.slow)], ids=["a few", "all"])


def chosen(cases, few, seed):
    """With the numbers that seed their noise."""
    return random.Random(seed).sample(list(enumerate(cases)), few or len(cases))


def drawn_by_pillow():
    picture = Image.new("RGBA", (64, 64), "black")
    ImageDraw.Draw(picture).ellipse((11, 17, 47, 53), (230, 25, 25))
    return torch.from_numpy(np.array(picture)) / 255


def test_the_judge_can_say_no():
    circle = drawn_by_pillow()
    assert describe(circle) == ("red", "circle", "black")
    assert describe(torch.cat([circle[:35], circle[:1].expand(29, -1, -1)]))[1] is None
    assert describe(torch.rand(64, 64, 4))[::2] == (None, None)


@pytest.mark.parametrize(
    "precision, few",
    [("exact", 4), ("int8", 4), *(pytest.param(*x, marks=pytest.mark.slow) for x in SLOW_DRAWINGS)],
)
def test_nine_in_ten_prompts_are_drawn(precision, few):
    model, wrong = load(MODEL_PATH, precision), []
    for seed, wanted in (asked := chosen(REQUESTS, few, precision)):
        request = prompts.parse("a {} {} on a {} background".format(*wanted))
        if (seen := describe(draw(model, request, None, seed, STEPS))) != wanted:
            wrong.append((wanted, seen))
    print(f"{precision}: {len(asked) - len(wrong)} of {len(asked)} prompts drawn; {model}")
    assert len(wrong) <= len(asked) // 10, wrong


@both_precisions
@a_few_or_all
def test_nine_in_ten_edits_change_only_what_they_ask(precision, few):
    model, reference, wrong = load(MODEL_PATH, precision), drawn_by_pillow(), []
    edits = [(field, word) for field, words in enumerate(prompts.CHOICES) for word in words]
    for seed, (field, word) in (asked := chosen(edits, few, precision)):
        wanted = ["red", "circle", "black"]
        wanted[field] = word
        picture = draw(model, prompts.parse(f"make it {word}"), reference, seed, STEPS)
        in_place = wanted[1] != "circle" or (ink_of(picture) != ink_of(reference)).mean() < 0.03
        if list(describe(picture)) != wanted or not in_place:
            wrong.append((wanted, describe(picture)))
    print(f"{precision}: {len(asked) - len(wrong)} of {len(asked)} edits made")
    assert len(wrong) <= len(asked) // 10, wrong


def test_the_model_is_small():
    assert MODEL_PATH.stat().st_size <= 8_000_000


def test_the_schedule_is_comfyuis():
    assert schedule(4) == pytest.approx([1, 0.8568, 0.666, 0.3992, 0], abs=1e-4)


def test_the_codec_keeps_pixels_and_crops_to_whole_patches():
    rgb = torch.rand(2, 10, 13, 3)
    decoded = codec.decode(codec.encode(rgb))
    torch.testing.assert_close(decoded[..., :3], rgb[:, :8, :12])
    assert (decoded[..., 3] == 1).all()


@pytest.mark.parametrize(
    "prompt, expected",
    [
        ("  A RED Circle, on a Gray background!\r\n", ("red", "circle", "grey", ())),
        ("turn the circle into a square", (None, "square", None, ())),
        ("a red cat on a blue background", ("red", None, None, ("cat", "blue background"))),
        ("a red circle on blue", ("red", "circle", None, ("blue background",))),
        ("make the background green", (None, None, None, ("green background",))),
        ("a black square", (None, "square", None, ("black square",))),
        ("make the cross white", (None, "cross", None, ("white cross",))),
        ("a red circle and a blue square", ("blue", "square", None, ("red", "circle"))),
        ("on a white background, a red circle", ("red", "circle", "white", ())),
        ("a circle on black", (None, "circle", "black", ())),
        ("red circle, black", ("red", "circle", "black", ())),
        ("", (None, None, None, ())),
    ],
)
def test_prompts(prompt, expected):
    assert prompts.parse(prompt) == expected
