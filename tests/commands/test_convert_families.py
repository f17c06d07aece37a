"""`convert` on the families that stay ComfyUI's module. tests/nodes/test_converted.py runs the results."""

import json
import struct

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from quickdit.cli import main
from quickdit.tests.support.fake_hub import sha256
from quickdit.tests.support.family_jobs import quantized
from quickdit.tests.support.quantized_sources import PREFIX, prefixed

LINEARS = ["transformer_blocks.0.attn.add_q_proj", "transformer_blocks.0.img_mlp.net.2"]
MODULATION = "transformer_blocks.0.txt_mod.1"


@pytest.fixture
def model():
    """Enough of the older Qwen-Image to be recognized."""
    weights = {f"{layer}.weight": torch.randn(128, 256) for layer in (*LINEARS, MODULATION, "proj_out")}
    weights |= {"txt_norm.weight": torch.ones(7), f"{LINEARS[0]}.bias": torch.randn(128)}
    return {key: x.bfloat16() for key, x in weights.items()}


@pytest.fixture
def convert(saved, tmp_path):
    def run(tensors, metadata=None, precision="int8"):
        (path := tmp_path / "new.safetensors").unlink(missing_ok=True)
        assert main(["convert", str(saved(tensors, metadata)), str(path), "--precision", precision]) == 0
        return path

    return run


def markers(path):
    found = {key.removesuffix(".comfy_quant"): x for key, x in load_file(path).items() if key.endswith("comfy_quant")}
    return {layer: json.loads(bytes(x)) for layer, x in found.items()}


def formats(path):
    return {layer: marker["format"] for layer, marker in markers(path).items()}


@pytest.mark.parametrize(
    "precision, stored, modulation",
    [
        ("int8", "int8_tensorwise", {}),
        ("mxfp8", "mxfp8", {}),
        ("int4", "asym_w4a8_int8", {MODULATION: "int8_tensorwise"}),
        ("nvfp4", "nvfp4", {MODULATION: "int8_tensorwise"}),
    ],
)
def test_the_block_linears_are_quantized_once_and_always_to_the_same_bytes(
    model, convert, precision, stored, modulation, caplog
):
    content = (path := convert(model, precision=precision)).read_bytes()
    assert formats(path) == dict.fromkeys(LINEARS, stored) | modulation
    assert convert(model, precision=precision).read_bytes() == content
    first = {key: x.clone() for key, x in load_file(path).items()}
    torch.testing.assert_close(load_file(convert(first, precision=precision)), first, rtol=0, atol=0)
    assert not caplog.text


def test_modulation_of_an_uneven_width_takes_a_finer_rotation(model, convert):
    path = convert(model | {f"{MODULATION}.weight": torch.randn(128, 384)}, precision="int4")
    assert markers(path)[MODULATION] == {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 64}


@pytest.mark.parametrize("prefix", [PREFIX, "transformer."])
def test_other_parts_and_true_metadata_are_kept_and_each_tensor_is_aligned(model, convert, tmp_path, prefix):
    hint = torch.tensor(list(b'{"attention": "comfy_kitchen_int8"}'), dtype=torch.uint8)
    inside = {"transformer_blocks.0.attn.comfy_attention.config": hint, "connector.ids": torch.arange(3)}
    parts = {
        "vae.mask": torch.tensor([True, False, True]),
        "vae.steps": torch.tensor(7),
        "vocoder.large": torch.randn(4_200_000),  # more than is copied at a time
        "text_encoders.t5.q.scale_weight": torch.tensor(2.0),
        "text_encoders.t5.scaled_fp8": torch.zeros(0),
    }
    true = {"config": '{"vae": {}}', "license": "é"}
    stale = {"modelspec.hash_sha256": "0x12", "sshs_model_hash": "34", "quickdit.source_sha256": "56"}
    path = convert(prefixed(model | inside, prefix) | parts, true | stale)
    expected = prefixed({key: x for key, x in (model | inside).items() if key.removesuffix(".weight") not in LINEARS})
    file, source = load_file(path), sha256((tmp_path / "other.safetensors").read_bytes())
    torch.testing.assert_close({key: file[key] for key in expected | parts}, expected | parts, rtol=0, atol=0)
    assert len(file) == len(expected | parts) + 3 * len(LINEARS)
    with safe_open(path, "pt") as opened:
        assert opened.metadata() == true | {"quickdit.source_sha256": source}
    content = path.read_bytes()
    header = json.loads(content[8 : (start := 8 + struct.unpack("<Q", content[:8])[0])])
    assert all((start + header[key]["data_offsets"][0]) % x.itemsize == 0 for key, x in file.items())


def scaled(model, layers, name="weight_scale"):
    fp8 = {f"{layer}.weight": model[f"{layer}.weight"].to(torch.float8_e4m3fn) for layer in layers}
    return model | fp8 | {f"{layer}.{name}": torch.tensor(2.0) for layer in layers}


@pytest.mark.parametrize("listed_under", [PREFIX, ""])
def test_the_headers_markers_become_tensors_of_the_layers_that_stay(model, convert, listed_under):
    fp8, text = {"format": "float8_e4m3fn"}, scaled({"text.q.weight": torch.ones(16, 16)}, ["text.q"])
    listed = {listed_under + layer: fp8 for layer in (*LINEARS, "proj_out", "gone")} | {"text.q": fp8}
    tensors = prefixed(scaled(model, [*LINEARS, "proj_out"]) | {f"{LINEARS[0]}.input_scale": torch.ones(())}) | text
    path = convert(tensors, {"_quantization_metadata": json.dumps({"layers": listed})})
    int8 = {PREFIX + layer: "int8_tensorwise" for layer in LINEARS}
    assert formats(path) == int8 | dict.fromkeys([f"{PREFIX}proj_out", "text.q"], "float8_e4m3fn")
    with safe_open(path, "pt") as file:
        assert list(file.metadata()) == ["quickdit.source_sha256"]
    assert f"{PREFIX}{LINEARS[0]}.input_scale" not in load_file(path)


@pytest.mark.parametrize("flag, options", [(0, {}), (2, {"full_precision_matrix_mult": True})])
def test_an_old_scaled_fp8_file_gets_todays_markers(model, convert, flag, options):
    path = convert(scaled(model, [*LINEARS, "proj_out"], "scale_weight") | {"scaled_fp8": torch.zeros(flag)})
    assert markers(path)["proj_out"] == {"format": "float8_e4m3fn"} | options
    assert [key for key in load_file(path) if "scale" in key and "blocks" not in key] == ["proj_out.weight_scale"]


@pytest.mark.parametrize("main_prefix, copy_prefix", [("", "ema."), (PREFIX, "model_ema.")])
def test_an_averaged_copy_is_left_out_with_a_notice(model, convert, caplog, main_prefix, copy_prefix):
    expected = load_file(convert(prefixed(model, main_prefix))).keys()
    assert load_file(convert(prefixed(model, main_prefix) | prefixed(model, copy_prefix))).keys() == expected
    assert f"second copy of the model, which no loader runs: {copy_prefix}" in caplog.text


def test_a_quantized_file_keeps_its_float_layers_with_a_notice(model, convert, caplog):
    assert formats(convert(quantized(model, LINEARS[:1]), precision="mxfp8")) == {LINEARS[0]: "mxfp8"}
    assert "does not convert these layers" in caplog.text and LINEARS[1] in caplog.text
    assert "the quality is at best the file's" in caplog.text


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda x: {"input_blocks.0.weight": torch.ones(2)}, "not a model of a family that QuickDiT knows"),
        (lambda x: {"a.lora_A.weight": torch.ones(2)}, "but a LoRA"),
        (lambda x: x | {"a.qweight": torch.ones(2)}, "QuantFunc or Nunchaku"),
        (lambda x: x | {f"{layer}.weight": torch.ones(128, 96) for layer in LINEARS}, "can convert none of its layers"),
        (lambda x: x | {f"{LINEARS[1]}.weight": torch.full((128, 256), torch.nan)}, "net.2 holds NaN"),
        (lambda x: x | {f"{LINEARS[1]}.weight": torch.ones(128, 256).char()}, "a format that the file does not name"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_no_file(model, saved, tmp_path, capsys, change, message):
    source = saved(change(model))
    assert main(["convert", str(source), str(tmp_path / "new.safetensors")]) == 1
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_each_format_of_a_mixed_file_gets_its_own_reason(model, convert, caplog):
    in_fp8 = {f"{LINEARS[1]}.weight": model[f"{LINEARS[1]}.weight"].to(torch.float8_e4m3fn)}
    convert(quantized(model, LINEARS[:1], "nvfp4") | in_fp8)
    assert "as float8_e4m3fn, which QuickDiT has no kernel for, and as nvfp4, which precision nvfp4" in caplog.text


@pytest.mark.parametrize("part", ["vae.decoder.conv_in.weight", "text_encoders.t5xxl.encoder.embed_tokens.weight"])
def test_another_models_checkpoint_is_not_taken_for_its_vae_or_text_encoder(saved, tmp_path, capsys, part):
    path = saved({key: torch.ones(2) for key in (f"{PREFIX}joint_blocks.0.x_block.attn.qkv.weight", part)})
    assert main(["convert", str(path), str(tmp_path / "new.safetensors")]) != 0
    assert "is not a model of a family that QuickDiT knows" in capsys.readouterr().err
