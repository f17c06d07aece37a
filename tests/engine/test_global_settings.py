from contextlib import contextmanager

import pytest
import torch

from quickdit.engine import load
from quickdit.engine.formats import PRECISIONS
from quickdit.kernels import quantized_attention
from quickdit.kernels.common.hadamard import convrot_factor, sylvester
from quickdit.tests.support.devices import DEVICE, randn
from quickdit.tests.support.oracle import CONTEXT_DIM


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_callers_autocast_and_defaults_change_no_bit(checkpoint, precision):
    """Past 256, bfloat16 cannot count the positions."""
    context, reference, latent = randn(1, 259, CONTEXT_DIM), randn(1, 64, 3, 2), randn(1, 64, 4, 4)
    qkv = randn(3, 1, 2, 20, 64)

    def results():
        convrot_factor.cache_clear()
        sylvester.cache_clear()
        model = load(checkpoint, precision, dtype=torch.float32)
        return model.step(model.prefill(context, (4, 4), [reference]), latent, 0.3), quantized_attention(*qkv)

    expected, dtypes = results(), map(default_dtype, (torch.bfloat16, torch.float16, torch.float64))
    for setting in (torch.autocast(DEVICE.type, torch.bfloat16), torch.device("meta"), *dtypes):
        with setting:
            found = results()
        torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=str(setting))
