"""On the demo model's trained weights, at small sizes. Times come from a clock that only counts calls."""

import contextlib
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from quickdit.bench import compare_steps
from quickdit.bench.compare import main
from quickdit.bench.edit_again import edit_again
from quickdit.demo import CONFIG, MODEL_PATH
from quickdit.engine.doctor import clock
from quickdit.engine.files.model_files import find_files
from quickdit.engine.qwen_image21 import loading
from quickdit.engine.qwen_image21.benchmark.stock import Stock
from quickdit.engine.qwen_image21.benchmark.workloads import Workload
from quickdit.engine.qwen_image21.denoiser import Denoiser
from quickdit.engine.qwen_image21.model import Model
from quickdit.kernels.gpu import TUNINGS
from quickdit.kernels.operations import operations_for, twins
from quickdit.tests.support.devices import DEVICE
from quickdit.tests.support.oracle import fuse_mlp
from quickdit.tests.support.random_weights import quantized_by_kitchen, write

SMALL = [Workload("text", 4, 0, text=6), Workload("an edit", 4, 2, text=12)]


@pytest.fixture(autouse=True)
def counting_clock(monkeypatch):
    spent = []

    def charge(owner, method, ms):
        real = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *arguments: (spent.append(ms), real(*arguments))[1])

    def timed_ms(work):
        spent.clear()
        work()
        return sum(spent)

    for cost in [(Stock, "prefill", 30), (Stock, "step", 10), (Denoiser, "prefill", 20), (Denoiser, "step", 5)]:
        charge(*cost)
    monkeypatch.setattr(clock, "timed_ms", timed_ms)
    monkeypatch.setattr(clock, "_sustained_ms", lambda work, seconds: [timed_ms(work)])


@pytest.fixture(scope="module")
def kitchens():
    return quantized_by_kitchen(fuse_mlp(load_file(MODEL_PATH, device=str(DEVICE))))


def compared(*precisions):
    rows = compare_steps.compare(find_files(MODEL_PATH), CONFIG, precisions, SMALL, DEVICE)
    return {(row["workload"], row["contender"]): row for row in rows}


@pytest.mark.parametrize("is_int8", [False, True])
def test_stock_gets_the_codes_of_comfy_kitchens_own_file(kitchens, is_int8, tmp_path):
    path, config = (write(kitchens, tmp_path / "a.safetensors"), CONFIG.fused()) if is_int8 else (MODEL_PATH, CONFIG)
    weights = compare_steps.stock_weights(find_files(path), config, DEVICE)
    torch.testing.assert_close(weights, kitchens, rtol=1e-5, atol=0)  # no code may differ; a scale's last bits may


def test_errors_are_against_exact_and_rank_as_the_formats_do():
    rows = compared("int8", "int4")
    for workload in ("text", "an edit"):
        exact, stock, int8, int4 = (rows[workload, name]["error"] for name in ("exact", "ComfyUI INT8", "int8", "int4"))
        assert exact == 0 < stock < 0.05
        assert 0 < int8 < 1.35 * stock < int4 < 0.3


def test_each_contender_is_timed_alone(monkeypatch):
    alive, outcome = weakref.WeakSet(), compare_steps._outcome

    def watched(model, job):
        alive.add(model)
        assert len(alive) == 1
        return outcome(model, job)

    monkeypatch.setattr(compare_steps, "_outcome", watched)
    rows, columns = compared("int8"), ("prefill_ms", "step_ms", "speedup", "note")
    assert [rows["an edit", "ComfyUI INT8"][column] for column in columns] == [30, 10, 1, ""]
    assert [rows["an edit", "int8"][column] for column in columns] == [20, 5, 2, ""]


def test_the_speed_up_is_over_the_faster_stock():
    times = {"exact": 200.0, "ComfyUI INT8": 180.0, "ComfyUI INT8, INT8 attention": 150.0, "int8": 100.0}
    rows = compare_steps._rows("", {name: compare_steps.Outcome("", step_ms=ms) for name, ms in times.items()})
    assert [row["speedup"] for row in rows] == pytest.approx([0.75, 0.8333, 1, 1.5], abs=1e-4)


def test_a_row_says_when_another_precision_ran_or_something_streamed(monkeypatch):
    monkeypatch.setattr(loading, "operations_for", lambda device: twins(TUNINGS[89]))
    monkeypatch.setattr(Model, "_spare_bytes", lambda self, tokens: -1e6)
    assert compared("mxfp8")["an edit", "mxfp8"]["note"] == "ran as int8; 0.0 GiB streamed from RAM"


def test_a_precision_that_fails_its_self_check_costs_only_its_own_rows(monkeypatch):
    broken = replace(operations_for(DEVICE), expand_int4=None)
    monkeypatch.setattr(loading, "operations_for", lambda device: broken)
    rows = compared("int4", "int8")
    assert all("failed its self-check" in rows[workload.name, "int4"]["note"] for workload in SMALL)
    assert (rows["text", "int4"]["step_ms"], rows["text", "int8"]["speedup"]) == ("", 2)


def test_what_does_not_fit_is_named_and_the_rest_is_measured(monkeypatch):
    def prefill(self, context, target, references, slots, whole=Stock.prefill):
        if references:
            raise torch.OutOfMemoryError
        return whole(self, context, target, references, slots)

    monkeypatch.setattr(Stock, "prefill", prefill)
    rows = compared("int8")
    assert [rows["an edit", "ComfyUI INT8"][column] for column in ("note", "error")] == ["out of memory", ""]
    assert rows["an edit", "int8"]["speedup"] == ""
    assert min(rows["an edit", "int8"]["error"], rows["text", "int8"]["speedup"]) > 0


def test_the_command_takes_a_pasted_path_of_shards_and_prints_a_table(sharded, monkeypatch, capsys):
    monkeypatch.setattr(compare_steps, "WORKLOADS", SMALL)
    monkeypatch.setattr(compare_steps, "require_both_sides_kernels", lambda device: None)
    monkeypatch.setattr(compare_steps, "available_bytes", lambda device: 7 << 30)
    monkeypatch.setattr(compare_steps, "vram_cap", lambda gib: contextlib.nullcontext(print(f"capped at {gib} GiB")))
    main([f' "{sharded}" ', "--precision", "INT4"])
    printed = capsys.readouterr().out
    assert printed.startswith("capped at 7.0 GiB")
    assert "| workload | contender | prefill_ms | step_ms | speedup | error | note |" in printed
    assert all(f"| an edit | {name} | " in printed for name in ("exact", "ComfyUI INT8", "int4"))


@pytest.mark.parametrize("path, message", [("missing.safetensors", "does not exist"), (__file__, "not a safetensors")])
def test_a_wrong_file_gets_one_message(path, message):
    with pytest.raises(SystemExit, match=message):
        main([path])


@pytest.mark.skipif(DEVICE.type == "cuda", reason="there is a GPU")
def test_nothing_is_timed_without_a_gpu():
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        main([str(MODEL_PATH)])


def test_an_edit_queued_again_is_prefilled_each_time_by_stock_and_once_by_us(kitchens):
    (row,) = edit_again(CONFIG, Stock(CONFIG, kitchens), MODEL_PATH, SMALL[1], DEVICE)
    assert (row["stock_ms"], row["quickdit_ms"], row["speedup"]) == (30 + 8 * 10, 8 * 5, 2.75)
    assert row["our_prefills_in_all"] == 1
