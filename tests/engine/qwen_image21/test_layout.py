"""Positions worked out by hand from ComfyUI's rule, which diffusers does not share where parities differ."""

import math

import pytest
import torch

from quickdit.engine.qwen_image21.layout import lay_out, rope_table


def positions(mask, sizes, slots, target):
    segments, target_positions = lay_out(torch.tensor(mask, dtype=torch.bool), sizes, slots, target)
    return [segment.positions.tolist() for segment in segments], target_positions.tolist()


def test_an_odd_reference_moves_up_half_a_token_for_an_even_target():
    prefix, target = positions([1, 1, 1], [(3, 2)], [2], (2, 2))
    assert prefix == [
        [[0, 0, 0], [1, 1, 1]],
        [[2, -1.5, -1], [2, -1.5, 0], [2, -0.5, -1], [2, -0.5, 0], [2, 0.5, -1], [2, 0.5, 0]],
        [[5, 5, 5]],
    ]
    assert target == [[6, -1, -1], [6, -1, 0], [6, 0, -1], [6, 0, 0]]


def test_an_even_reference_moves_down_half_a_token_for_an_odd_target():
    prefix, target = positions([1], [(1, 2)], [1], (1, 3))
    assert prefix == [[[0, 0, 0]], [[1, -1, -1.5], [1, -1, -0.5]]]
    assert target == [[3, -1, -2], [3, -1, -1], [3, -1, 0]]


def test_masked_text_is_left_out_but_advances_the_position():
    assert positions([1, 0, 1, 0], [], [], (1, 1)) == ([[[0, 0, 0], [2, 2, 2]]], [[4, -1, -1]])


def test_half_positions_reach_the_angles():
    table = rope_table(torch.tensor([[2, -1.5, 0.5]]), torch.device("cpu"))[0]
    for pair, angle in {0: 2, 4: 2 / 100, 8: -1.5, 22: -1.5 / 100, 36: 0.5}.items():
        assert table[pair].tolist() == pytest.approx([math.cos(angle), math.sin(angle)], abs=1e-6)
