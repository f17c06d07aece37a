import re

import pytest

from quickdit.tests.support.fake_hub import sha256
from quickdit.tests.support.ltx_jobs import ltx_graph
from quickdit.tests.support.small_jobs import graph, loading
from quickdit.tests.support.workflows import demo, node, through


def report_of(comfyui, job):
    result = comfyui.run(
        job | {"report": node("QuickDiTReport", model=job["sampler"]["inputs"]["model"], after=["sampler", 0])}
    )
    assert result.error is None
    return result.outputs["report"]["text"][0]


@pytest.fixture
def breaking(comfyui):
    def plant(operation):
        assert comfyui.run({"break": node("StandInBreak", operation=operation)}).error is None

    yield plant
    plant("")


def test_it_has_the_machine_the_checks_the_file_and_what_the_job_really_used(comfyui, checkpoint):
    text = report_of(comfyui, through(graph(precision="int4", attention="exact"), "QuickDiTAttention"))
    assert all(fact in text for fact in ("driver: ", "torch: ", sha256(checkpoint.read_bytes())))
    assert "Precision int4, attention exact. You chose int4" in text
    assert "Ran with precision int4, attention 8bit" in text.split("\nMachine")[0]
    assert "Last job" in comfyui.run({"report": node("QuickDiTReport")}).texts["report"]


def test_the_last_job_comes_first_by_its_true_name_and_passed_checks_take_one_line(comfyui):
    text = report_of(comfyui, demo("a red cross", seed=18, steps=3))
    last_job, machine, *_ = (section.splitlines() for section in text.split("\n\n"))
    assert last_job[:2] == ["Last job", "  QuickDiT's built-in demo model."] and "Qwen" not in text
    assert "precision int8, attention 8bit" in last_job[2]
    assert re.match(r"  Time a step: \d+ ms, over 3 steps", last_job[3])
    assert [line.split(":")[0] for line in last_job[4:]] == ["  Weights", "  Prompt cache"]
    assert machine[0] == "Machine" and re.search(r"self-check: (\d\d+) of \1 passed", machine[-1])
    assert text.count("passed") == 1


def test_a_cancelled_job_is_the_last_job_and_says_so(comfyui):
    assert comfyui.run(graph(steps=10000), interrupt_at=("sampler", 1)).interrupted
    assert "The job stopped before its end." in comfyui.run({"report": node("QuickDiTReport")}).texts["report"]


@pytest.mark.slow
def test_race_adds_what_doctor_bench_prints(comfyui):
    text = comfyui.run({"report": node("QuickDiTReport", race=True)}).outputs["report"]["text"][0]
    race = text.split("\nRace\n")[1]
    assert all(f"| {name} |" in race for name in ("int8", "int4-a4", "nvfp4")) and "\nFastest\n" in race


@pytest.mark.usefixtures("ltx_files")
def test_another_job_replaces_the_last(comfyui):
    comfyui.run(graph())
    last_job = report_of(comfyui, ltx_graph()).split("\nMachine")[0]
    assert "112 of 112 int8 layer calls" in last_job
    assert "24 were below min_tokens" in last_job
    assert "Qwen" not in last_job


def test_a_failed_kernel_is_passed_over_under_auto_and_stops_a_job_that_names_it(
    comfyui, fresh_copy, breaking, machine
):
    machine(stock_opens=False)
    breaking("int8_gemm")
    text = report_of(comfyui, graph(fresh_copy))
    assert "expected 64, found 0" in text.split("\n\n")[1] and text.split("\n\n")[1].startswith("Problems\n")
    assert "Ran with precision exact" in text
    assert "cannot run int8: the kernel int8_gemm" in comfyui.run(graph(fresh_copy, precision="int8")).error
    breaking("attend")
    job = graph(fresh_copy, precision="int4")
    assert "goes on with exact attention" in comfyui.run(job).warnings[0]
    assert "failed its self-check" in comfyui.run(through(job, "QuickDiTAttention")).error


def test_under_auto_a_failed_kernel_sends_the_file_to_a_stock_loader_that_opens_it(comfyui, fresh_copy, breaking):
    breaking("int8_gemm")
    assert "model class: QwenImage21," in comfyui.run(loading(fresh_copy)).log
    assert "own loader" in report_of(comfyui, graph(fresh_copy)).split("\nMachine")[0]
