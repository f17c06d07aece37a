from dataclasses import replace

import comfy_kitchen
import pytest
import torch

from quickdit.engine import single_layers
from quickdit.engine.formats.int8 import RotatedInt8
from quickdit.kernels.operations import twins
from quickdit.tests.support.devices import TUNINGS, randn
from quickdit.tests.support.measures import relative_error


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_linear_on_a_files_weight_equals_comfy_kitchens(has_bias):
    x, weight, bias = randn(2, 37, 1024)[..., ::2], RotatedInt8.quantize(randn(384, 512) / 20), randn(384)
    bias = bias if has_bias else None
    expected = comfy_kitchen.int8_linear(
        x.contiguous(), weight.codes, weight.scale[:, None], bias, x.dtype, convrot=True
    )
    assert relative_error(single_layers.quantized_linear(x, weight, bias), expected) < 0.01
    assert single_layers.quantized_linear(x[:, :0], weight, bias).shape == (2, 0, 384)


@pytest.mark.parametrize("generation", [86, 90])
def test_a_layer_that_ends_inside_a_tile_has_that_edge_checked_on_every_gpu(generation, monkeypatch):
    asked = []
    monkeypatch.setattr(single_layers, "operations_for", lambda device: replace(twins(TUNINGS[generation])))
    monkeypatch.setattr(single_layers, "require", lambda ops, device, check: asked.append(check))
    for rows in (256, 384):
        single_layers.quantized_linear(randn(3, 256), RotatedInt8.quantize(randn(rows, 256)), None)
    assert [check.ragged for check in asked if check.kernel == "int8_gemm"] == [False, True]


def test_an_mlp_sees_a_chunk_at_a_time_and_gives_the_same_bits(monkeypatch):
    x, weight, seen = randn(2, 11, 256), RotatedInt8.quantize(randn(256, 256)), []

    def mlp(rows):
        seen.append(rows.shape[:-1].numel())
        return single_layers.quantized_linear(rows, weight, None)

    assert weight.codes.is_contiguous()  # as the kernels need, also for a single group
    expected = mlp(x)
    monkeypatch.setattr(single_layers, "CHUNK_ROWS", 8)
    assert torch.equal(single_layers.in_row_chunks(mlp, x), expected)
    assert seen == [22, 8, 8, 6]
