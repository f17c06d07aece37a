import itertools
import random

import numpy as np
import pytest
import torch

from quickdit.kernels import attention_workspace

CLIP = (1, 32, 178_560, 178_560, 128)


def test_the_3k_clip_by_hand():
    rows = 32 * 178_560  # 1,395 whole tiles a head
    tile_scales = 32 * 1395 * 4 + 128  # aligned to 256
    workspace = attention_workspace(*CLIP)
    assert workspace.nbytes == 2 * rows * 128 + tile_scales + 3 * 32 * 128 * 4
    assert all(attention_workspace(*CLIP, generation=n).nbytes <= 2_274_530_048 for n in (80, 86, 89, 90, 120))


def test_sizes_are_python_ints_even_from_numpys_32_bit_ones():
    workspace = attention_workspace(*np.array([6, *CLIP[1:]], np.int32))
    assert workspace.nbytes == pytest.approx(6 * attention_workspace(*CLIP).nbytes, abs=2000)
    numbers = [workspace.nbytes, *(n for r in workspace.regions for n in (r.offset, r.nbytes, *r.shape))]
    assert {type(number) for number in numbers} == {int}


def test_any_plan_is_aligned_without_gaps_within_its_budget_and_within_a_launchs_limits():
    chance = random.Random(0)
    for _ in range(500):
        batch, heads, q_len, k_len = (int(2 ** chance.uniform(0, top)) for top in (14, 8, 30, 30))
        options = {"q_len": q_len, "k_len": k_len, "head_dim": chance.choice([64, 128])}
        options["generation"] = chance.choice([86, 89, 90])
        budget = int(attention_workspace(1, 1, **options).nbytes * 2 ** chance.uniform(0, 24))
        nbytes, regions, group, groups = attention_workspace(batch, heads, budget=budget, **options)
        assert [r.offset for r in regions] + [nbytes] == [0, *itertools.accumulate(r.nbytes for r in regions)]
        assert all(r.offset % 256 == 0 for r in regions)
        assert nbytes <= budget
        assert group <= 65535
        assert group * max(q_len, k_len) < 2**31
        assert groups == (
            len(range(0, batch, group // heads)) if group >= heads else batch * len(range(0, heads, group))
        )


def test_too_small_a_budget_says_what_one_head_needs():
    one_head = attention_workspace(1, 1, *CLIP[2:]).nbytes
    assert attention_workspace(*CLIP, budget=one_head).groups == 32
    with pytest.raises(torch.OutOfMemoryError, match=f"needs {one_head:,} bytes for one head, and has 1,000"):
        attention_workspace(*CLIP, budget=1000)


@pytest.mark.parametrize("sizes, message", [((1, 1, 1, 1, 80), "64 or 128"), ((1, 0, 1, 1, 64), "heads must be")])
def test_a_wrong_size_is_named(sizes, message):
    with pytest.raises(ValueError, match=message):
        attention_workspace(*sizes)
