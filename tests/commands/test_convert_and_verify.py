import os
import shutil
import subprocess
import sys

import comfy_kitchen as ck
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from quickdit.cli import main
from quickdit.engine.formats import QUANTIZED
from quickdit.engine.hub import hashes
from quickdit.tests.support.devices import assert_same_codes
from quickdit.tests.support.fake_hub import folder_pin, sha256
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.oracle import fuse_mlp, velocity
from quickdit.tests.support.random_weights import quantized_by_kitchen

READ_BY_COMFYUI = """
import sys, torch
from safetensors.torch import save_file
sys.path.insert(0, sys.argv[1])
import comfy.cli_args
comfy.cli_args.args.cpu = True
import comfy.ops, comfy.utils

file, metadata = comfy.utils.load_torch_file(sys.argv[2], return_metadata=True)
file, _ = comfy.utils.convert_old_quants(file, "", metadata)
operations, decoded = comfy.ops.mixed_precision_ops(comfy.utils.detect_layer_quantization(file, ""), torch.float32), {}
for layer in [key.removesuffix(".comfy_quant") for key in file if key.endswith(".comfy_quant")]:
    rows, columns = file[f"{layer}.weight"].shape
    linear = operations.Linear(columns * (1 + (f"{layer}.weight_scale_2" in file)), rows, bias=False, device="cpu")
    linear.load_state_dict({key[len(layer) + 1 :]: x for key, x in file.items() if key.startswith(f"{layer}.")})
    decoded[f"{layer}.weight"] = linear.weight.dequantize().contiguous()
save_file(decoded, sys.argv[3])
"""
KILLED_HALF_WAY = """
import os, sys
from pathlib import Path
from quickdit.commands import convert
from quickdit.cli import main
from contextlib import nullcontext

def die(done, total):
    if done > total / 2 and list(Path(sys.argv[2]).parent.glob("*.part")):
        os._exit(9)

convert.byte_bar = lambda label: nullcontext(die)
main(["convert", *sys.argv[1:]])
"""


@pytest.fixture
def converted(checkpoint, tmp_path):
    assert main(["convert", str(checkpoint), str(tmp_path / "int8.safetensors"), "--precision", "INT8"]) == 0
    return tmp_path / "int8.safetensors"


def test_it_writes_what_comfy_kitchen_would_and_records_its_source(checkpoint, weights, converted):
    ours, theirs = load_file(converted), quantized_by_kitchen(fuse_mlp(weights))
    assert {key: x.dtype for key, x in ours.items()} == {key: x.dtype for key, x in theirs.items()}
    for key, tensor in ours.items():
        if tensor.dtype == torch.int8:
            assert_same_codes(tensor, theirs[key], share=1e-4)
        elif tensor.is_floating_point():
            torch.testing.assert_close(tensor, theirs[key])
    with safe_open(converted, "pt") as file:
        assert file.metadata() == {"quickdit.source_sha256": sha256(checkpoint.read_bytes())}
    assert torch.equal(velocity(converted), velocity(checkpoint))


@pytest.mark.parametrize("precision, bound", [("int8", 0.01), ("mxfp8", 0.03), ("nvfp4", 0.09)])  # 0.30 has no W4A8
def test_comfyuis_own_layers_decode_it_to_our_weights(
    checkpoint, weights, saved, tmp_path, elsewhere, precision, bound
):
    converted = tmp_path / "new.sft"
    assert main(["convert", str(checkpoint), str(converted), "--precision", precision]) == 0
    arguments = [os.environ["COMFYUI_PATH"], converted, tmp_path / "decoded"]
    subprocess.run([sys.executable, "-c", READ_BY_COMFYUI, *arguments], check=True, **elsewhere)
    decoded, original = load_file(tmp_path / "decoded"), fuse_mlp(weights)
    assert len(decoded) == 2 * 6
    assert all(relative_error(weight, original[key]) < bound for key, weight in decoded.items())
    assert relative_error(velocity(converted, "exact"), velocity(saved(original | decoded), "exact")) < 1e-5


@pytest.mark.parametrize("precision", ["mxfp8", "int4", "nvfp4"])
def test_comfy_kitchen_decodes_the_other_formats_to_our_weights(checkpoint, weights, tmp_path, precision, caplog):
    path, again = tmp_path / "new.safetensors", tmp_path / "again.safetensors"
    assert main(["convert", str(checkpoint), str(path), "--precision", precision]) == 0
    file, original = load_file(path), fuse_mlp(weights)
    theirs = quantized_by_kitchen(original, precision)
    assert {key: (x.shape, x.itemsize) for key, x in file.items() if "comfy" not in key} == {
        key: (x.shape, x.itemsize) for key, x in theirs.items() if "comfy" not in key
    }
    for key in (key.replace("comfy_quant", "weight") for key in file if key.endswith("comfy_quant")):
        if precision == "mxfp8":
            decoded = ck.dequantize_mxfp8(file[key], file[f"{key}_scale"].view(torch.float8_e8m0fnu), torch.float32)
        elif precision == "nvfp4":
            decoded = ck.dequantize_nvfp4(file[key], file[f"{key}_scale_2"], file[f"{key}_scale"], torch.float32)
        else:
            parts = (file[key + part] for part in ("", "_s_rel", "_s_channel", "_codebook"))
            decoded = ck.dequantize_w4a8_int8_weight(*parts, output_dtype=torch.float32)
        torch.testing.assert_close(decoded, QUANTIZED[precision].for_files().quantize(original[key]).dequantize())
    # At load, nvfp4 gets a branch that no file holds.
    assert torch.equal(velocity(path), velocity(checkpoint, precision)) == (precision != "nvfp4")
    assert main(["convert", str(path), str(again), "--precision", precision]) == 0
    assert torch.equal(velocity(again), velocity(path))
    assert not caplog.text


def test_halves_with_different_codebooks_run_as_they_are_and_are_converted_to_one(weights, saved, tmp_path, caplog):
    file = quantized_by_kitchen(weights, "int4")
    for layer in ("img_mlp.proj", "attn.to_v"):
        file[f"transformer_blocks.0.{layer}.weight_codebook"] *= -0.5
    source, path = saved(file), tmp_path / "new.safetensors"
    assert torch.equal(velocity(source), velocity(source, "int4"))
    assert relative_error(velocity(source), velocity(source, "exact")) < 0.04
    assert main(["convert", str(source), str(path), "--precision", "int4"]) == 0
    assert "transformer_blocks.0.img_mlp.gate_up again, since its halves have different codebooks" in caplog.text
    assert relative_error(velocity(path), velocity(source, "exact")) < 0.06


def test_nvfp4_halves_with_different_scales_are_converted_to_one(weights, saved, tmp_path, caplog):
    source, path = saved(quantized_by_kitchen(weights, "nvfp4")), tmp_path / "new.safetensors"
    assert main(["convert", str(source), str(path), "--precision", "nvfp4"]) == 0
    assert "transformer_blocks.0.img_mlp.gate_up again, since its halves have different scales" in caplog.text
    assert relative_error(velocity(path, "exact"), velocity(source, "exact")) < 0.06


def test_the_bytes_do_not_depend_on_the_run_and_an_int8_source_is_kept(checkpoint, converted, sharded, tmp_path):
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 2)
    try:
        assert main(["convert", str(shutil.copy(checkpoint, tmp_path / "b.sft")), str(tmp_path / "2.safetensors")]) == 0
    finally:
        torch.set_num_threads(threads)
    assert (tmp_path / "2.safetensors").read_bytes() == converted.read_bytes()
    for number, source in enumerate([converted, sharded], 3):
        path = tmp_path / f"{number}.safetensors"
        assert main(["convert", str(source), str(path)]) == 0
        torch.testing.assert_close(load_file(path), load_file(converted), rtol=0, atol=0, check_dtype=False)


def test_a_killed_conversion_leaves_nothing_finished_and_the_next_cleans_up(checkpoint, tmp_path, elsewhere):
    path = tmp_path / "int8.safetensors"
    assert subprocess.call([sys.executable, "-c", KILLED_HALF_WAY, checkpoint, path], **elsewhere) == 9
    assert not list(tmp_path.glob("*.safetensors"))
    assert main(["convert", str(checkpoint), str(path)]) == 0
    assert list(tmp_path.iterdir()) == [path]


def test_a_refused_conversion_changes_nothing(checkpoint, weights, saved, tmp_path, capsys):
    damaged = saved(weights | {"proj_out.weight": weights["proj_out.weight"] / 0})
    content, new = damaged.read_bytes(), str(tmp_path / "new.safetensors")
    for arguments, message in [
        ([damaged, new], "proj_out holds NaN"),
        ([checkpoint, damaged], "never overwrites"),
        ([checkpoint, new, "--sha256", "0" * 64], "not the pinned file"),
        ([checkpoint, tmp_path / "new.ckpt"], "must end in .safetensors"),
        ([checkpoint, tmp_path / "missing" / "new.safetensors"], "missing does not exist"),
    ]:
        assert main(["convert", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err
        assert (list(tmp_path.iterdir()), damaged.read_bytes()) == ([damaged], content)


def test_verify_prints_the_hash_and_the_source(checkpoint, converted, sharded, capsys):
    capsys.readouterr()
    assert main(["verify", str(converted)]) == 0
    first, identity, source = capsys.readouterr().out.splitlines()
    assert first == f"{sha256(converted.read_bytes())}  {converted}"
    assert "not in QuickDiT's catalog" in identity
    assert sha256(checkpoint.read_bytes()) in source
    assert main(["verify", str(sharded), "--sha256", folder_pin(sharded).upper()]) == 0
    assert main(["verify", str(sharded), "--sha256", ""]) == 1


def test_verify_never_trusts_a_remembered_hash_and_corrects_it(converted, capsys):
    hashes.remember(converted, hashes.stamp_of(converted), "0" * 64)
    assert hashes.sha256_of(converted) == "0" * 64
    assert main(["verify", str(converted), "--sha256", "0" * 64]) == 1
    assert f"{sha256(converted.read_bytes())}, not {'0' * 64}" in capsys.readouterr().err
    assert hashes.sha256_of(converted) == sha256(converted.read_bytes())
