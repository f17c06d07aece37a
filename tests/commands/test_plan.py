import json

import pytest
import torch

from quickdit.cli import main
from quickdit.engine import load
from quickdit.tests.support.oracle import CONTEXT_DIM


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
