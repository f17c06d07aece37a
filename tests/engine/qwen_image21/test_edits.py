import pytest
import torch

from quickdit.engine.formats import QUANTIZED
from quickdit.engine.formats.precision import Rows
from quickdit.engine.qwen_image21.loading import load_denoiser
from quickdit.tests.support.devices import DEVICE, randn
from quickdit.tests.support.random_weights import quantized_by_kitchen

LAYER = "transformer_blocks.0.img_mlp.out"


@pytest.mark.parametrize("is_float", [True, False], ids=["float file", "quantized file"])
@pytest.mark.parametrize("precision", QUANTIZED)
def test_a_lora_of_a_quarter_of_a_step_survives(weights, saved, precision, is_float):
    path, x = saved(weights if is_float else quantized_by_kitchen(weights, precision)), randn(2048, 768)
    denoiser = load_denoiser(path, precision, device=DEVICE, dtype=torch.float32)

    def output():
        out = x.new_zeros(len(x), 256)
        denoiser.weights.fetch(1).down.apply(denoiser.ops, Rows(x), out, x.new_ones(256))
        return out

    before, weight = output(), weights[f"{LAYER}.weight"].to(x)
    step = 12**0.5 * (QUANTIZED[precision].quantize(weight).dequantize() - weight).std()
    change = randn(256, 64) @ randn(64, 768)
    change *= step / 4 / change.std()
    denoiser.weights.set_edits({LAYER: change.add})
    denoiser.weights.complete(denoiser.ops)
    expected = x @ change.T
    share = ((output() - before) * expected).sum() / expected.square().sum()
    print(f"{precision}: {share:.3f} of the change survives")
    assert 0.9 < share < 1.1


def test_only_the_edited_block_is_built_again_and_a_failed_edit_leaves_nothing_stale(checkpoint):
    denoiser = load_denoiser(checkpoint, device="cpu")
    weights = denoiser.weights
    before = [weights.fetch(part) for part in range(3)]
    weights.set_edits({LAYER: torch.neg, "transformer_blocks.1.attn.to_q": lambda weight: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        weights.complete(denoiser.ops)
    assert torch.equal(weights.fetch(1).down.codes, -before[1].down.codes)
    weights.set_edits({})
    weights.complete(denoiser.ops)
    assert weights.fetch(0) is before[0]
    assert all(torch.equal(weights.fetch(part).down.codes, before[part].down.codes) for part in (1, 2))
