import pytest
import torch

from quickdit.engine import single_layers
from quickdit.engine.formats import RotatedInt8
from quickdit.kernels import quantized_attention
from quickdit.kernels.attention import grouped
from quickdit.kernels.gpu import TUNINGS
from quickdit.kernels.operations import fused, operations_for
from quickdit.tests.support.devices import DEVICE, randn


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_a_compiled_model_runs_our_kernels_at_any_length_and_compiles_none_of_their_launchers(monkeypatch):
    ops, weight, graphs = (
        fused(TUNINGS[86]) if DEVICE.type == "cpu" else operations_for(DEVICE),
        RotatedInt8.quantize(randn(256, 256)),
        [],
    )
    for module in (grouped, single_layers):
        monkeypatch.setattr(module, "operations_for", lambda device: ops)

    def model(x):
        heads = single_layers.quantized_linear(x * 2, weight, None).view(1, -1, 2, 128).transpose(1, 2)
        return quantized_attention(heads, heads, heads) + 1

    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph.forward)
    for length in (256, 384):
        assert torch.equal(compiled(x := randn(length, 256, dtype=torch.bfloat16)), model(x))
    assert graphs and not any("empty" in code for code in graphs)
