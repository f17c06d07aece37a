import pytest
import torch

from quickdit.engine import load
from quickdit.kernels import quantized_attention
from quickdit.tests.support.devices import DEVICE, randn
from quickdit.tests.support.oracle import CONTEXT_DIM


@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_a_callers_autocast_changes_no_bit(checkpoint, precision):
    context, latent, qkv = randn(1, 5, CONTEXT_DIM), randn(1, 64, 4, 4), randn(3, 1, 2, 20, 64)

    def results():
        model = load(checkpoint, precision, dtype=torch.float32)
        return model.step(model.prefill(context, (4, 4)), latent, 0.5), quantized_attention(*qkv)

    expected = results()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)
