import pytest

from quickdit.tests.support.fake_hub import sha256
from quickdit.tests.support.ltx_jobs import ltx_graph
from quickdit.tests.support.small_jobs import graph, loading
from quickdit.tests.support.workflows import node, through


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
    assert all(fact in text for fact in ("driver: ", "torch: ", "expand_int4 passed", sha256(checkpoint.read_bytes())))
    assert "Precision int4, attention exact. You chose int4" in text
    assert "Qwen-Image-2.1: precision int4, attention 8bit" in text.split("Last job")[1]
    assert "Last job" in comfyui.run({"report": node("QuickDiTReport")}).texts["report"]


@pytest.mark.usefixtures("ltx_files")
def test_another_job_replaces_the_last(comfyui):
    comfyui.run(graph())
    last_job = report_of(comfyui, ltx_graph()).split("Last job")[1]
    assert "112 of 112 int8 layer calls" in last_job
    assert "24 were below min_tokens" in last_job
    assert "Qwen" not in last_job


def test_a_failed_kernel_is_passed_over_under_auto_and_stops_a_job_that_names_it(
    comfyui, fresh_copy, breaking, machine
):
    machine(stock_opens=False)
    breaking("int8_gemm")
    text = report_of(comfyui, graph(fresh_copy))
    assert "expected 64, found 0" in text
    assert "Qwen-Image-2.1: precision exact" in text
    assert "cannot run int8: the kernel int8_gemm" in comfyui.run(graph(fresh_copy, precision="int8")).error
    breaking("attend")
    job = graph(fresh_copy, precision="int4")
    assert "goes on with exact attention" in comfyui.run(job).warnings[0]
    assert "failed its self-check" in comfyui.run(through(job, "QuickDiTAttention")).error


def test_under_auto_a_failed_kernel_sends_the_file_to_a_stock_loader_that_opens_it(comfyui, fresh_copy, breaking):
    breaking("int8_gemm")
    assert "model class: QwenImage21," in comfyui.run(loading(fresh_copy)).log
    assert "own loader" in report_of(comfyui, graph(fresh_copy)).split("Last job")[1]
