import json

import pytest
import torch
from safetensors.torch import load_file

from quickdit.cli import main
from quickdit.engine import load
from quickdit.tests.support.oracle import CONTEXT_DIM
from quickdit.tests.support.quantized_sources import prefixed


def plan(capsys, *arguments):
    assert main(["plan", *map(str, arguments), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    return {region["name"]: region["nbytes"] for region in printed["regions"]} | {"total": printed["nbytes"]}


def test_an_attention_shape(capsys):
    clip = ["attention", "--heads", "32", "--tokens", "178560"]
    assert plan(capsys, *clip)["values"] == 32 * 178_560 * 128
    assert plan(capsys, *clip, "--gpu", "8.6", "--key-tokens", 100)["values"] == 32 * 128 * 128
    assert main(["plan", *clip]) == 0
    assert "1,462,991,360 bytes    1.36 GiB" in capsys.readouterr().out.splitlines()[-1]


def test_the_published_model_weighs_what_its_files_do(capsys):
    assert plan(capsys, "model")["weights"] == pytest.approx(7_256_783_064, abs=100_000)  # less its header
    sizes = plan(
        capsys, "model", "--precision", "exact", "--size", " 1280 X 720", "--references", 2, "--text-tokens", 0
    )
    assert sizes["weights"] == pytest.approx(14_230_280_616, abs=100_000)
    assert sizes["cache"] == 32 * 2 * (2 * 80 * 45) * 4096 * 2


def test_a_files_cache_is_what_prefill_keeps(capsys, checkpoint):
    model = load(checkpoint, device="cpu")
    (row,) = model.prefill(torch.ones(1, 9, CONTEXT_DIM), (2, 2), [torch.ones(1, 64, 12, 12)])._rows
    sizes = plan(
        capsys, "model", checkpoint, "--size", 32, "--references", 1, "--reference-size", 192, "--text-tokens", 9
    )
    assert sizes["cache"] == sum(row.key_segments.fetch(block).keys.untyped_storage().nbytes() for block in range(2))


@pytest.mark.parametrize("arguments", [["--size", "big"], ["--size", "8"], ["--references", "17"], ["--gpu", "7.5"]])
def test_a_wrong_value_is_named(capsys, arguments):
    with pytest.raises(SystemExit):
        main(["plan", "model", *arguments])
    assert f"argument {arguments[0]}: must be" in capsys.readouterr().err


def printed(capsys, *arguments):
    assert main(["plan", "model", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_ltx_25s_3k_clip_without_a_file(capsys):
    clip = ["--model", "LTX-2.5", "--size", "3072x1920", "--frames", 241]
    text = printed(capsys, *clip)
    assert "178,560 tokens" in text
    assert [line.split()[0] for line in text.splitlines() if "estimate" in line] == ["activations"]
    assert plan(capsys, "model", *clip, "--precision", "exact")["weights"] == 42_018_190_584
    values = 48 * (16 * 4096**2 + 16 * 2048**2 + 4 * 4096 * 2048 + 4 * 2048**2)
    sizes = plan(capsys, "model", *clip)
    assert sizes["weights"] == pytest.approx(42_018_190_584 - values, rel=0.001)
    assert 15.5 <= sizes["activations"] / 2**30 <= 1.1 * 15.5  # one block's peak, from docs/benchmarks.md


@pytest.fixture
def wan(saved):
    layers = {"blocks.0.self_attn.q": (256, 256), "blocks.0.ffn.0": (1024, 256), "head.head": (64, 256)}
    weights = {f"{layer}.weight": torch.ones(shape) for layer, shape in layers.items()}
    return saved(weights | {"head.modulation": torch.ones(1, 2, 256)})


def test_a_video_models_file(capsys, wan):
    assert "32,760 tokens" in printed(capsys, wan, "--size", "832x480", "--frames", 81)  # 52 x 30 x 21
    floats = 2 * (64 * 256 + 2 * 256)
    assert plan(capsys, "model", wan)["weights"] == 1280 * (256 + 4) + floats
    assert plan(capsys, "model", wan, "--precision", "exact")["weights"] == 1280 * 256 * 2 + floats
    assert plan(capsys, "model", wan, "--precision", "nvfp4", "--gpu", "8.6") == plan(capsys, "model", wan)
    short, long = (plan(capsys, "model", wan, "--frames", frames)["activations"] for frames in (41, 81))
    assert long / short == pytest.approx(21 / 11, rel=0.01)


def test_an_averaged_copy_takes_no_memory(capsys, wan, saved):
    expected, weights = plan(capsys, "model", wan), prefixed(load_file(wan), "")
    assert plan(capsys, "model", saved(weights | prefixed(weights, "ema."))) == expected


def test_a_job_that_the_model_cannot_do_is_refused(capsys, saved):
    other = saved({"input_blocks.0.weight": torch.ones(2)})
    for arguments, message in [
        (["--frames", 9], "Qwen-Image-2.1 makes pictures"),
        (["--model", "ltx-2.5", "--size", 16], "at least 32 pixels"),
        ([other, "--model", "ltx-2.5"], "not both"),
        ([other], "not a model of a family that QuickDiT knows"),
    ]:
        assert main(["plan", "model", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err
