import pytest
import torch

from quickdit.bench.random_weights import quantized_by_kitchen
from quickdit.engine.loading import load_denoiser
from quickdit.tests.support.devices import DEVICE, randn

LAYER = "transformer_blocks.0.img_mlp.out"


@pytest.mark.parametrize("file", [dict, quantized_by_kitchen], ids=["float file", "INT8 file"])
def test_a_lora_of_a_quarter_of_a_step_survives(weights, saved, file):
    denoiser, x = load_denoiser(saved(file(weights)), device=DEVICE, dtype=torch.float32), randn(2048, 768)

    def output():
        out = x.new_zeros(len(x), 256)
        denoiser.weights.fetch(1).down.apply(denoiser.ops, x, out, gate=x.new_ones(256))
        return out

    before, step = output(), denoiser.weights.fetch(1).down.scale.mean()
    change = randn(256, 8) @ randn(8, 768)
    change *= step / 4 / change.std()
    denoiser.weights.set_edits({LAYER: change.add})
    denoiser.weights.complete()
    expected = x @ change.T
    share = ((output() - before) * expected).sum() / expected.square().sum()
    print(f"{share:.3f} of the change survives")
    assert 0.9 < share < 1.1


def test_only_the_edited_block_is_built_again_and_a_failed_edit_leaves_nothing_stale(checkpoint):
    weights = load_denoiser(checkpoint, device="cpu").weights
    before = [weights.fetch(part) for part in range(3)]
    weights.set_edits({LAYER: torch.neg, "transformer_blocks.1.attn.to_q": lambda weight: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        weights.complete()
    assert torch.equal(weights.fetch(1).down.codes, -before[1].down.codes)
    weights.set_edits({})
    weights.complete()
    assert weights.fetch(0) is before[0]
    assert all(torch.equal(weights.fetch(part).down.codes, before[part].down.codes) for part in (1, 2))
