import json
from dataclasses import replace

import pytest
import torch

from quickdit.cli import main
from quickdit.engine.doctor import findings
from quickdit.kernels.operations import operations_for
from quickdit.tests.support.devices import DEVICE


def test_a_sound_machine_passes_and_is_timed(capsys):
    assert main(["doctor", "--json", "--bench"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["ok"]
    assert report["machine"]["torch"] == torch.__version__
    assert {"int8_gemm", "expand_int4", "attention"} < {result["kernel"].split()[0] for result in report["kernels"]}
    assert list(report["precisions"]) == ["auto", "exact", "int8", "mxfp8", "int4", "int4-a4"]
    assert {"torch", "int8", "int4", "int4-a4", "8bit"} <= {row["kernel"] for row in report["timings"]}


def test_a_failed_check_is_named_with_what_follows_from_it(monkeypatch, capsys):
    broken = replace(operations_for(DEVICE), int8_gemm=lambda *operands: operands[4].zero_())
    monkeypatch.setattr(findings, "operations_for", lambda device: broken)
    assert main(["doctor"]) == 1
    text = capsys.readouterr().out
    assert "expected 64, found 0" in text
    assert "auto: runs as exact" in text
    assert "int4: QuickDiT cannot run int4: int8_gemm" in text
    assert "expand_int4 passed" in text


def test_a_gpu_that_the_kernels_cannot_run_on_fails(monkeypatch, capsys):
    monkeypatch.setattr(findings, "launch_problem", lambda device: "there is no C compiler")
    assert main(["doctor", "--json"]) == 1
    assert "no C compiler" in json.loads(capsys.readouterr().out)["operations"]


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_a_wrong_device_is_named(capsys, device):
    assert main(["doctor", "--device", device]) == 1
    assert device in capsys.readouterr().err
