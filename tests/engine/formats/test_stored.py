"""comfy-kitchen writes each format, and says what it decodes to."""

import json
import random

import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor

from quickdit.engine import load
from quickdit.engine.files.checkpoint import open_checkpoint
from quickdit.engine.files.layer_reader import LayerReader
from quickdit.engine.files.model_files import find_files
from quickdit.engine.formats import PRECISIONS
from quickdit.tests.support.devices import DEVICE
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.oracle import velocity
from quickdit.tests.support.random_weights import quantized_by_kitchen

INT8, FP8, GROUPED = "TensorWiseINT8Layout", "TensorCoreFP8Layout", "AsymW4A8Int8Layout"
ROTATED = {"per_channel": True, "convrot": True}
# name: ComfyUI's format, comfy-kitchen's layout and options, and what K must be a multiple of
CASES = {
    "int8 convrot": ("int8_tensorwise", INT8, ROTATED, 256),
    "int8 convrot 64": ("int8_tensorwise", INT8, ROTATED | {"convrot_groupsize": 64}, 64),
    "int8 rows": ("int8_tensorwise", INT8, {"per_channel": True}, 1),
    "int8 scalar": ("int8_tensorwise", INT8, {}, 1),
    "e4m3": ("float8_e4m3fn", FP8, {}, 1),
    "e5m2": ("float8_e5m2", FP8, {"dtype": torch.float8_e5m2}, 1),
    "mxfp8": ("mxfp8", "TensorCoreMXFP8Layout", {}, 1),
    "nvfp4": ("nvfp4", "TensorCoreNVFP4Layout", {}, 1),
    "w4a8": ("asym_w4a8_int8", GROUPED, {}, 256),
    "w4a8 uniform": (
        "asym_w4a8_int8",
        GROUPED,
        {"codebook": False, "group_size": 32, "scale_dtype": torch.float32},
        256,
    ),
    "w4a8 in 32s": ("asym_w4a8_int8", GROUPED, {"codebook": False, "group_size": 32}, 256),
    "w4a8 corrected": ("asym_w4a8_int8", GROUPED, {"codebook": False, "symmetric": False}, 256),
    "w6a8": ("w6a8_int8", GROUPED, {"bits": 6, "codebook": False, "scale_search": False}, 256),
    "w4a4": ("convrot_w4a4", "TensorCoreConvRotW4A4Layout", {}, 256),
}
# The precision that runs a file as it is, and a bound on what its activations' rounding costs.
OWN = {"int8 convrot": ("int8", 0.04), "mxfp8": ("mxfp8", 0.08), "w4a8": ("int4", 0.04), "w4a4": ("int4-a4", 0.25)}
OWN |= {"w4a8 in 32s": OWN["w4a8"], "nvfp4": ("nvfp4", 0.25)}


def written_by_kitchen(case, layer, weight):
    """The file's tensors, and the weight that they stand for."""
    name, layout, options, _ = CASES[case]
    quantized = QuantizedTensor.from_float(weight.float(), layout, **options)
    marker = {"format": name} | {
        k: v for k, v in options.items() if k in ("convrot", "convrot_groupsize", "group_size")
    }
    tensors = {key: tensor.contiguous() for key, tensor in quantized.state_dict(f"{layer}.weight").items()}
    tensors[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)
    return tensors, quantized.dequantize()


def decoded(path, shape):
    with open_checkpoint(find_files(path)) as checkpoint:
        return LayerReader(checkpoint, {"a": {"a": shape}}, {}, DEVICE).floats("a", torch.float32).cpu()


@pytest.mark.parametrize("case", CASES)
def test_a_layer_of_any_size_decodes_as_in_comfy_kitchen(case, saved):
    sizes, multiple = random.Random(case), CASES[case][3]
    # The last spans several chunks, which start within a tile of swizzled scales.
    for rows, columns in [(1, 1), (sizes.randint(2, 300), sizes.randint(2, 700)), (701, 1700)]:
        shape = (rows, columns + -columns % multiple)
        tensors, expected = written_by_kitchen(case, "a", torch.randn(shape) * torch.rand(rows, 1) ** 3)
        torch.testing.assert_close(decoded(saved(tensors), shape), expected)


@pytest.mark.parametrize(
    "case, precision",
    [*((case, own) for case, (own, _) in OWN.items()), ("w4a4", "int4"), ("w4a4", "int8"), ("w4a8", "int8")],
)
def test_a_files_codes_are_kept(case, precision, saved):
    tensors, expected = written_by_kitchen(case, "a", torch.randn(704, 1536) * torch.rand(704, 1))
    with open_checkpoint(find_files(saved(tensors))) as checkpoint:
        weight = LayerReader(checkpoint, {"a": {"a": expected.shape}}, {}, DEVICE).quantized(PRECISIONS[precision], "a")
    torch.testing.assert_close(weight.dequantize().cpu(), expected)


@pytest.mark.parametrize("case", ["mxfp8", "nvfp4", "w4a8"])
def test_scales_may_be_saved_as_bytes(case, saved):
    tensors, expected = written_by_kitchen(case, "a", torch.randn(40, 256))
    key = "a.weight_s_rel" if case == "w4a8" else "a.weight_scale"
    torch.testing.assert_close(decoded(saved(tensors | {key: tensors[key].view(torch.uint8)}), (40, 256)), expected)


def test_a_scale_on_the_input_is_folded_into_the_weight(saved):
    (tensors, weight), scale, x = written_by_kitchen("nvfp4", "a", torch.randn(20, 40)), torch.rand(40), torch.randn(40)
    torch.testing.assert_close(
        decoded(saved(tensors | {"a.pre_quant_scale": scale}), (20, 40)) @ x, weight @ (x * scale)
    )


@pytest.mark.parametrize("case", CASES)
def test_a_whole_model_runs_in_its_own_precision_or_says_that_it_is_decoded(case, weights, saved, caplog):
    file, plain = dict(weights), dict(weights)
    for key in (key for key, weight in weights.items() if key.startswith("transformer_blocks") and weight.ndim == 2):
        tensors, plain[key] = written_by_kitchen(case, key.removesuffix(".weight"), weights[key])
        file |= tensors | {key.replace("weight", "input_scale"): torch.ones(())}
    expected = velocity(saved({key: weight.contiguous() for key, weight in plain.items()}), "exact")
    assert relative_error(velocity(saved(file), "exact"), expected) < 1e-5
    assert not caplog.text
    precision, bound = OWN.get(case, ("int8", 0.04))
    assert relative_error(velocity(saved(file)), expected) < bound
    assert len(caplog.messages) == (case not in OWN)
    assert f"precision {precision}," in repr(load(saved(file), device="cpu"))
    assert all("has no kernel for" in message for message in caplog.messages)


def test_an_nvfp4_file_needs_no_markers_and_one_with_input_scales_is_converted(weights, saved, caplog):
    marked = quantized_by_kitchen(weights, "nvfp4")
    expected, unmarked = velocity(saved(marked)), {key: x for key, x in marked.items() if "comfy_quant" not in key}
    assert torch.equal(velocity(saved(unmarked)), expected)
    assert not caplog.text
    path = saved(unmarked | {"transformer_blocks.0.attn.to_v.pre_quant_scale": torch.full((256,), 4.0)})
    exact = velocity(path, "exact")
    assert relative_error(velocity(path, "nvfp4"), exact) < relative_error(expected, exact) / 2
    assert "converts it to nvfp4" in caplog.text


def test_old_fp8_files_with_and_without_scales(weights, saved, caplog):
    cast = {key: weight.to(torch.float8_e4m3fn) for key, weight in weights.items()}
    expected = velocity(saved({key: weight.float() for key, weight in cast.items()}), "exact")
    assert torch.equal(velocity(saved(cast), "exact"), expected)
    layer = "transformer_blocks.0.attn.to_v"
    scaled = cast | {
        "scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn),
        f"{layer}.weight": (cast[f"{layer}.weight"].float() * 4).to(torch.float8_e4m3fn),
        f"{layer}.scale_weight": torch.tensor(0.25),
        f"{layer}.scale_input": torch.tensor(1.0),
    }
    assert torch.equal(velocity(saved(scaled), "exact"), expected)
    assert not caplog.text


@pytest.mark.parametrize("case", ["e4m3", "mxfp8", "nvfp4", "w4a8", "w4a4"])
def test_a_nan_in_a_scale_is_refused(case, weights, saved):
    layer = "transformer_blocks.0.attn.to_v"
    tensors, _ = written_by_kitchen(case, layer, weights[f"{layer}.weight"])
    scale = tensors[f"{layer}.weight_s_rel" if case == "w4a8" else f"{layer}.weight_scale"]
    scale.view(-1).view(torch.uint8)[: scale.itemsize] = 255
    with pytest.raises(ValueError, match=f"{layer} holds NaN"):
        load(saved(weights | tensors))


@pytest.mark.parametrize(
    "case, damage",
    [
        ("mxfp8", {"weight": [0xFF]}),
        ("mxfp8", {"weight": [0x7F]}),
        ("mxfp8", {"weight": [0xFE], "weight_scale": [250]}),  # -448 * 2^123 overflows
        ("nvfp4", {"weight_scale": [0x7F]}),
        ("nvfp4", {"weight_scale_2": [0xFF] * 4}),
        ("w4a8", {"weight_codebook": [0xFF] * 4}),
        ("w4a8", {"weight_s_channel": [0xFF] * 4}),
    ],
)
def test_damage_is_found_in_codes_that_are_kept_as_they_are(case, damage, saved):
    tensors, _ = written_by_kitchen(case, "a", torch.randn(32, 256))
    for part, first_bytes in damage.items():
        tensors[f"a.{part}"].view(-1).view(torch.uint8)[: len(first_bytes)] = torch.tensor(first_bytes)
    with open_checkpoint(find_files(saved(tensors))) as checkpoint:
        own = PRECISIONS[OWN[case][0]]
        assert checkpoint.holds("a", own)
        for precision in (own, None):
            with pytest.raises(ValueError, match="a holds NaN"):
                list(checkpoint.rows("a", (32, 256), DEVICE, precision))
