import json
import re
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from quickdit.cli import main
from quickdit.engine.doctor import clock, findings, race
from quickdit.engine.doctor.race import OURS, THEIRS, THEIRS_IN_INT8
from quickdit.engine.formats import PRECISIONS
from quickdit.engine.qwen_image21.benchmark import entries
from quickdit.engine.qwen_image21.benchmark.entries import SMALL_CONFIG, SMALL_WORKLOADS
from quickdit.engine.qwen_image21.benchmark.workloads import Job
from quickdit.kernels.operations import operations_for
from quickdit.tests.support.devices import DEVICE
from quickdit.tests.support.measures import relative_error


def test_a_sound_machine_passes_and_is_timed(capsys):
    assert main(["doctor", "--json", "--bench"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["ok"]
    assert report["machine"]["torch"] == torch.__version__
    assert {"int8_gemm", "expand_int4", "attention"} < {result["kernel"].split()[0] for result in report["kernels"]}
    assert list(report["precisions"]) == ["auto", "exact", "int8", "mxfp8", "int4", "int4-a4", "nvfp4", "fastest"]
    assert {"torch", "int8", "int4", "int4-a4", "8bit"} <= {row["kernel"] for row in report["timings"]}
    timed = {(row["precision"], row["engine"]) for row in report["race"] if row["step_ms"]}
    assert timed >= {(name, engine) for name in ("exact", "int8", "int4", "int4-a4") for engine in (OURS, THEIRS)}
    assert "the fastest choice here is" in report["fastest"]


def test_without_comfy_kitchen_it_races_torch_and_ends_on_the_fastest(monkeypatch, capsys):
    monkeypatch.setattr(entries, "find_spec", lambda name: None)
    monkeypatch.setattr(clock, "_sustained_ms", lambda work, seconds: [1.0])
    assert main(["doctor", "--bench"]) == 0
    text = capsys.readouterr().out
    assert "| exact | QuickDiT | 1 |" in text and "| ComfyUI |" not in text
    assert re.search("comfy-kitchen is not installed.* fastest choice here is QuickDiT", text.splitlines()[-1])


@pytest.mark.parametrize(
    "times, verdict",
    [
        ((90, 120, 110, 95), "is QuickDiT with precision 'int8'."),
        (
            (120, 130, 110, None),
            "(precision 'comfyui') on a file in the int8_tensorwise format, with its INT8 attention.",
        ),
        (
            (None, 100, 110, 60),
            "'int4-a4'. 4 bits change the picture the most. Without them, it is ComfyUI's own loader",
        ),
    ],
)
def test_the_fastest_is_named_even_if_it_is_comfyuis(monkeypatch, times, verdict):
    def entry(name, ms):
        return race.Entry(*name, lambda: SimpleNamespace(prefill=lambda *_: 1 / ms, step=lambda *_: ms))

    monkeypatch.setattr(clock, "_sustained_ms", lambda work, seconds: [work()])
    field = map(entry, [("int8", OURS), ("int8", THEIRS), ("int8", THEIRS_IN_INT8), ("int4-a4", OURS)], times)
    rows = race.race(list(field), Job(SMALL_WORKLOADS[0], SMALL_CONFIG, DEVICE), 0)
    assert verdict in race.fastest(rows)
    assert rows[0]["speedup"] == (times[0] and min(times[1:3]) / times[0])
    assert [bool(row["note"]) for row in rows] == [ms is None for ms in times]


def test_every_entry_of_the_race_computes_the_same_model():
    job = Job(SMALL_WORKLOADS[1], SMALL_CONFIG, DEVICE)
    first, *others = entries.entries(SMALL_CONFIG, 3, map(PRECISIONS.get, ["exact", "int8", "int4"]), DEVICE)
    once = next(entries.entries(SMALL_CONFIG, 1, [PRECISIONS["exact"]], DEVICE))
    assert relative_error(job.run(once.model()), expected := job.run(first.model())) > 0.3
    for precision, engine, model in others:
        assert relative_error(job.run(model()), expected) < (0.25 if precision == "int4" else 0.06), (precision, engine)


def test_a_crash_during_the_race_still_prints_what_was_found(monkeypatch, capsys):
    monkeypatch.setattr(clock, "_sustained_ms", lambda work, seconds: [1.0])
    monkeypatch.setattr(race, "race_ms", Mock(side_effect=RuntimeError("CUDA error: an illegal memory access")))
    assert main(["doctor", "--bench"]) == 1
    printed = capsys.readouterr()
    assert re.search(r"self-check: (\d+) of \1 passed", printed.out) and "Timings" in printed.out
    assert "illegal memory access" in printed.err


def test_a_failed_check_is_named_with_what_follows_from_it(monkeypatch, capsys):
    broken = replace(operations_for(DEVICE), int8_gemm=lambda *operands: operands[4].zero_())
    monkeypatch.setattr(findings, "operations_for", lambda device: broken)
    assert main(["doctor"]) == 1
    text = capsys.readouterr().out
    assert "expected 64, found 0" in text
    assert "auto: runs as exact" in text
    assert "int4: QuickDiT cannot run int4: the kernel int8_gemm" in text
    assert text.startswith("Problems\n  the kernel int8_gemm")
    passed, checks = map(int, re.search(r"self-check: (\d+) of (\d+) passed", text).groups())
    assert checks - passed == text.split("Machine")[0].count("failed its self-check") and text.count(" passed") == 1


def test_a_gpu_that_the_kernels_cannot_run_on_fails(monkeypatch, capsys):
    monkeypatch.setattr(findings, "launch_problem", lambda device: "this GPU has 7.5")
    assert main(["doctor", "--json"]) == 1
    assert "has 7.5" in json.loads(capsys.readouterr().out)["operations"]


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_a_wrong_device_is_named(capsys, device):
    assert main(["doctor", "--device", device]) == 1
    assert device in capsys.readouterr().err


def test_of_two_copies_of_a_package_the_one_that_is_imported_is_reported(monkeypatch, tmp_path):
    (record := tmp_path / "safetensors-99.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: safetensors\nVersion: 99.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert findings.machine(DEVICE)["safetensors"] == "99.0"
