import json
import re

import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor

from quickdit.engine import load
from quickdit.engine.formats.int8 import RotatedInt8
from quickdit.engine.qwen_image21.loading import load_denoiser
from quickdit.engine.selection import PRECISION_CHOICES
from quickdit.kernels.common.hadamard import transpose_groups
from quickdit.kernels.gpu import TUNINGS
from quickdit.kernels.operations import twins
from quickdit.tests.support.devices import assert_same_codes
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.oracle import fuse_mlp, velocity
from quickdit.tests.support.random_weights import quantized_by_kitchen

LAYER = "transformer_blocks.1.img_mlp.out"


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


@pytest.mark.parametrize("precision", ["exact", "int8"])
@pytest.mark.parametrize("prefix", ["", "diffusion_model.", "model.diffusion_model.", "transformer.", "net._orig_mod."])
def test_fused_split_and_prefixed_files_give_the_same_bits(checkpoint, weights, saved, precision, prefix):
    other = {prefix + key: weight.float() for key, weight in fuse_mlp(weights).items()}
    assert torch.equal(velocity(saved(other), precision), velocity(checkpoint, precision))


@pytest.mark.parametrize(
    "main, copy",
    [("", "ema."), ("model.diffusion_model.", "ema."), ("model.diffusion_model.", ""), ("transformer.", "model_ema.")],
)
def test_the_main_weights_run_and_not_a_copy_beside_them(checkpoint, weights, saved, main, copy):
    file = {main + key: x for key, x in weights.items()} | {copy + key: x / 2 for key, x in weights.items()}
    assert torch.equal(velocity(saved(file), "exact"), velocity(checkpoint, "exact"))


def test_a_lone_ema_copy_runs_and_two_models_are_refused(checkpoint, weights, saved):
    assert torch.equal(velocity(saved({f"ema.{key}": x for key, x in weights.items()})), velocity(checkpoint))
    with pytest.raises(ValueError, match=r"several models, under 'student\.', 'teacher\.'"):
        load(saved({name + key: x.clone() for key, x in weights.items() for name in ("student.", "teacher.")}))


@pytest.mark.parametrize("rows, columns", [(1, 256), (77, 768), (2100, 256)])
def test_int8_is_comfy_kitchens_format(rows, columns):
    weight = torch.randn(rows, columns) * torch.rand(rows, 1)
    theirs = QuantizedTensor.from_float(weight, "TensorWiseINT8Layout", per_channel=True, convrot=True)
    codes, scale = theirs._qdata, theirs._params.scale.flatten()
    ours = RotatedInt8.quantize(weight)
    assert_same_codes(ours.codes, codes, share=1e-4)
    torch.testing.assert_close(ours.scale, scale)
    torch.testing.assert_close(RotatedInt8(codes, scale).dequantize(), theirs.dequantize())


@pytest.mark.parametrize("layout", [dict, fuse_mlp])
def test_an_int8_file_is_not_quantized_again(checkpoint, weights, saved, layout):
    file = quantized_by_kitchen(layout(weights))
    # Quantizing again would stretch these codes back out to 127.
    file[f"{LAYER}.weight"] //= 2
    file[f"{LAYER}.weight_scale"] *= 2
    down = load_denoiser(saved(file), device="cpu").weights.fetch(2).down
    assert torch.equal(transpose_groups(down.codes), file[f"{LAYER}.weight"])
    assert torch.equal(down.scale, file[f"{LAYER}.weight_scale"].flatten())
    path, expected = saved(quantized_by_kitchen(layout(weights))), velocity(checkpoint, "exact")
    assert relative_error(velocity(path), expected) < 0.04
    assert relative_error(velocity(path, "exact"), expected) < 0.02


def test_markers_may_sit_in_the_header_with_options_under_params(weights, saved):
    file = quantized_by_kitchen(weights)
    expected = velocity(saved(file))
    options = {"format": "int8_tensorwise", "params": {"convrot": True}}
    layers = {key.removesuffix(".comfy_quant"): options for key in file if key.endswith(".comfy_quant")}
    bare = {f"model.diffusion_model.{key}": value for key, value in file.items() if not key.endswith(".comfy_quant")}
    assert torch.equal(velocity(saved(bare, {"_quantization_metadata": json.dumps({"layers": layers})})), expected)


def test_a_float_layer_in_an_int8_file_and_a_stray_tensor_are_named(weights, saved, caplog):
    file = {key: value for key, value in quantized_by_kitchen(weights).items() if not key.startswith(LAYER)}
    load(saved(file | {f"{LAYER}.weight": weights[f"{LAYER}.weight"], "img_in.bias": torch.ones(256)}))
    assert f"keeps them unquantized: {LAYER}" in caplog.text
    assert "ignores these tensors of other.safetensors: img_in.bias" in caplog.text


@pytest.mark.parametrize(
    "quantized, key, value, message",
    [
        (False, "txt_in.text_norm.weight", None, "not a Qwen-Image-2.1 diffusion model"),
        (False, f"{LAYER}.weight", None, f"{LAYER}.weight is missing"),
        (False, f"{LAYER}.weight", torch.ones(256, 512), "has shape [256, 512], but the other layers imply [256, 768]"),
        (False, f"{LAYER}.weight", torch.full((256, 768), torch.nan), f"{LAYER} holds NaN"),
        (False, f"{LAYER}.weight", torch.ones(256, 768).int(), "quantized (I32)"),
        (False, f"{LAYER}.scale_weight", torch.ones(()), "in a format that the file does not name"),
        (True, f"{LAYER}.comfy_quant", None, "quantized (I8) in a format that the file does not name"),
        (True, f"{LAYER}.comfy_quant", marker(format="awq"), f"{LAYER} is stored as 'awq'"),
        (True, f"{LAYER}.comfy_quant", marker(format="nvfp4"), "is I8 [256, 768], but nvfp4 needs I8 [256, 384]"),
        (True, f"{LAYER}.comfy_quant", marker(format="int8_tensorwise", convrot=True, convrot_groupsize=128), "of 4"),
        (True, f"{LAYER}.comfy_quant", marker(format="x" * 5000), "is not a short text"),
        (True, f"{LAYER}.comfy_quant", marker(), "is stored as 'None'"),
        (False, "img_in.weight", torch.ones(8320, 64), "its width is 8,320, and must be from 1 to 8,192"),
        (True, f"{LAYER}.comfy_quant", marker()[:1], "how it was quantized are damaged"),
        (True, f"{LAYER}.weight_scale", None, f"{LAYER}.weight_scale is missing"),
        (True, f"{LAYER}.weight_scale", torch.full((256, 1), torch.inf), f"{LAYER} holds NaN"),
    ],
)
def test_a_wrong_tensor_is_named_with_its_file(weights, saved, quantized, key, value, message):
    file = (quantized_by_kitchen(weights) if quantized else weights) | {key: value}
    with pytest.raises(ValueError, match=rf"other\.safetensors: .*{re.escape(message)}"):
        load(saved({key: value for key, value in file.items() if value is not None}))


@pytest.mark.parametrize(
    "option, message",
    [
        (
            {"precision": "fp8"},
            "precision must be one of auto, exact, int8, mxfp8, int4, int4-a4, nvfp4, fastest, not 'fp8'",
        ),
        ({"attention": "sage"}, "attention must be one of auto, exact, 8bit, not 'sage'"),
        ({"dtype": torch.float16}, "activations overflow float16"),
        ({"device": "cuda:99"}, "device is 'cuda:99', but torch sees"),
    ],
)
def test_a_wrong_option_is_named(checkpoint, option, message):
    with pytest.raises(ValueError, match=message):
        load(checkpoint, **option)


def test_auto_attention_follows_the_precision(checkpoint):
    assert "precision int8, attention 8bit" in repr(load(checkpoint))
    assert "precision exact, attention exact" in repr(load(checkpoint, " Exact"))


@pytest.mark.parametrize("generation", [86, 90, 120])
@pytest.mark.parametrize("precision", PRECISION_CHOICES)
def test_the_size_that_is_promised_is_the_size_that_is_built(checkpoint, precision, generation):
    weights = load_denoiser(checkpoint, precision, device="cpu", ops=twins(TUNINGS[generation])).weights
    assert weights.nbytes == sum(weights.fetch(part).nbytes for part in range(3))
