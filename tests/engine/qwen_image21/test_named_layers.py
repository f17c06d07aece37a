from functools import partial

import torch
import torch.nn.functional as F

from quickdit.engine.formats.precision import Rows
from quickdit.engine.qwen_image21.loading import load_denoiser
from quickdit.kernels.operations import fused, twins
from quickdit.tests.support.devices import DEVICE, every_path
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.random_weights import quantized_by_kitchen

MLP = "transformer_blocks.1.img_mlp"


@every_path
def test_a_layer_on_the_kernels_is_its_own_rows_of_the_fused_product(checkpoint, weights, precision, tuning):
    denoiser, x = load_denoiser(checkpoint, precision, device=DEVICE, ops=twins(tuning)), torch.randn(1, 3, 256)
    expected = F.linear(x, weights[f"{MLP}.proj.weight"].float())
    found = denoiser.layers.own_result(fused(tuning), f"{MLP}.proj", x)
    assert relative_error(found.cpu(), expected) < (0.02 if precision == "int8" else 0.17)


def test_a_small_lora_adds_under_a_tenth_of_the_noise_that_merging_adds(weights, saved):
    """The noise is what a layer's change has besides the LoRA's own. A step is a row's peak over 127."""
    path, x = saved(quantized_by_kitchen(weights)), torch.randn(1, 64, 256)
    denoiser, change = load_denoiser(path, "int8", device="cpu"), torch.randn(256, 8) @ torch.randn(8, 256) / 8**0.5
    layer = "transformer_blocks.0.attn.to_v"
    change *= quantized_by_kitchen(weights)[f"{layer}.weight_scale"] / 4
    own = partial(denoiser.layers.own_result, denoiser.ops, layer)

    def values(calls):
        """Of the first block, as a step computes them."""
        denoiser.layers.calls, qkv = calls, x.new_empty(64, 768)
        with denoiser.layers.blocks() as blocks:
            next(blocks).qkv.apply(denoiser.ops, Rows(x[0]), qkv)
        return qkv[:, 512:]

    before, called = values({}), values({layer: lambda rows: own(rows) + F.linear(rows, change)})
    denoiser.weights.set_edits({layer: lambda weight: weight + change})
    denoiser.weights.complete(denoiser.ops)
    noise, merging_noise = (relative_error(after - before, F.linear(x[0], change)) for after in (called, values({})))
    print(f"the noise is {noise:.2g} of the LoRA unmerged, and {merging_noise:.2g} merged")
    assert noise < merging_noise / 10
