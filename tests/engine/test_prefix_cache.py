from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from quickdit.engine.prefix_cache import PrefixCache
from quickdit.engine.qwen_image21.inputs import Prompt


@pytest.fixture
def find():
    cache = PrefixCache(SimpleNamespace(prefill=lambda prompt, on_block: object()))
    return SimpleNamespace(prefix=lambda prompt: cache.prefix_for(prompt, None), drop_unused=cache.drop_unused)


def prompt():
    torch.manual_seed(0)
    return Prompt(torch.randn(5, 8), torch.ones(5, dtype=torch.bool), tuple(torch.randn(2, 64, 2, 2)), (1, 2), (4, 4))


def test_only_equal_content_shares_a_prefix(find):
    a = prompt()
    others = [
        replace(a, context=a.context[:4], mask=a.mask[:4]),
        replace(a, mask=~a.mask),
        replace(a, references=a.references[::-1]),
        replace(a, references=a.references[:1], slots=(1,)),
        replace(a, slots=(1, 3)),
        replace(a, target=(4, 5)),
    ]
    assert len({find.prefix(p) for p in [a, *others]}) == 7
    assert find.prefix(prompt()) is find.prefix(a)


def test_a_tensor_changed_in_place_is_another_prompt(find):
    a = prompt()
    before = find.prefix(a)
    a.references[1][63, 1, 1] += 1e-3
    assert find.prefix(a) is not before


def test_what_a_whole_step_did_not_use_is_dropped(find):
    a, b = prompt(), replace(prompt(), target=(2, 2))
    kept, dropped = find.prefix(a), find.prefix(b)
    for _ in range(2):
        find.drop_unused()
        assert find.prefix(a) is kept
    assert find.prefix(b) is not dropped
