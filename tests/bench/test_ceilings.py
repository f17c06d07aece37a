"""On the demo model: 5 blocks of width 256, with an MLP of 512. The clock ticks 1 ms each time that it is read."""

import itertools

import pytest
import torch

from quickdit.bench import ceilings
from quickdit.demo import CONFIG, MODEL_PATH
from quickdit.engine.doctor import clock
from quickdit.engine.qwen_image21.benchmark.workloads import Job, Workload
from quickdit.engine.qwen_image21.loading import load_denoiser
from quickdit.engine.qwen_image21.model import Model
from quickdit.kernels.operations import operations_for
from quickdit.tests.support.devices import DEVICE, needs_gpu

EDIT = Workload("an edit", 4, 2, text=12)  # 16 tokens in the target, and 12 + 2 * 16 in the prefix
ONE_A_MS = dict.fromkeys([ceilings.GEMM, ceilings.ATTENTION, ceilings.EXACT_ATTENTION, ceilings.COPY], 1e3)


@pytest.fixture
def ticking_clock(monkeypatch):
    ticks = itertools.count()

    class Mark:
        def __init__(self):
            self.ms = next(ticks)

        def elapsed_time(self, later):
            return later.ms - self.ms

    monkeypatch.setattr(ceilings, "_mark", Mark)
    monkeypatch.setattr(clock, "_sustained_ms", lambda work, seconds: [(work(), 4.0)[1]])
    return ticks


@pytest.fixture(scope="module")
def denoiser():
    return load_denoiser(MODEL_PATH, "int8", "8bit", DEVICE, torch.bfloat16)


def work_of_each_kernel(meter):
    """At a ceiling of one a millisecond, a kernel's least time is its work."""
    return {row["kernel"]: (row["calls"], round(row["share"] * row["ms"])) for row in meter.rows(ONE_A_MS)[:-2]}


def test_a_steps_work_is_counted_as_by_hand(denoiser, ticking_clock):
    meter, job = ceilings.Meter(denoiser), Job(EDIT, CONFIG, DEVICE)
    prefix = job.prefill(meter.model)
    meter.run(lambda model: job.step(model, prefix))
    stored_segment = 128 * 256 * 2 + 2 * 4 + 3 * 256 * 4  # one tile
    assert work_of_each_kernel(meter) == {
        "int8_gemm, 256 to 768": (5, 5 * 2 * 16 * 256 * 768),
        "int8_gemm, 256 to 256": (5, 5 * 2 * 16 * 256 * 256),
        "int8_gemm, 256 to 1024": (5, 5 * 2 * 16 * 256 * 1024),
        "int8_gemm, 512 to 256": (5, 5 * 2 * 16 * 512 * 256),
        "rotate_quantize, 256, with the norm": (10, 10 * 16 * (256 * 3 + 4)),
        "rotate_quantize, 256": (5, 5 * 16 * (256 * 3 + 4)),
        "rotate_quantize, 512": (5, 5 * 16 * (512 * 3 + 4)),
        "quantize_keys": (5, 5 * (16 * 256 * 4 + stored_segment)),
        "attend": (5, 5 * 4 * 16 * (16 + 44) * 256),
    }


def test_prefills_attention_is_counted_segment_by_segment(denoiser, ticking_clock):
    meter = ceilings.Meter(denoiser)
    meter.run(Job(EDIT, CONFIG, DEVICE).prefill)
    work = work_of_each_kernel(meter)  # of 4 blocks, since the last does not attend
    assert work["exact attention"] == (4 * 3, 4 * 4 * (4 * 4 + 6 * 26 + 2 * 44) * 256)  # three texts
    assert work["attend"] == (4 * 2, 4 * 4 * (16 * 20 + 16 * 42) * 256)  # and the references between them


def test_the_timed_model_gives_the_same_bits(denoiser, ticking_clock):
    job = Job(EDIT, CONFIG, DEVICE)
    assert torch.equal(job.run(ceilings.Meter(denoiser).model), job.run(Model(denoiser)))


def test_a_stall_in_one_pass_changes_no_row(denoiser, ticking_clock):
    meter, job = ceilings.Meter(denoiser), Job(EDIT, CONFIG, DEVICE)
    for stall in (0, 0, 0, 0, 0, 1000):
        meter.run(lambda model, stall=stall: (job.prefill(model), list(itertools.islice(ticking_clock, stall))))
    *kernels, rest, _ = meter.rows(ONE_A_MS)
    assert rest["ms"] == sum(row["calls"] for row in kernels) + 1


@needs_gpu
def test_cudas_events_give_every_kernel_a_time(denoiser):
    meter = ceilings.Meter(denoiser)
    meter.run(Job(EDIT, CONFIG, DEVICE).run)
    torch.cuda.synchronize()
    assert all(row["ms"] > 0 for row in meter.rows(ONE_A_MS))


def test_the_tables_account_for_the_whole_of_each_pass(ticking_clock):
    tables = dict(ceilings.shares_of_ceilings(CONFIG, MODEL_PATH, [Workload("text", 4, 0, 6), EDIT], DEVICE, side=256))
    attention = 4 * 512 * 512 * 128
    amounts = [2 * 256**3, attention, attention, 2 * 2 * 256 * 256 * 2]
    amounts += [2 * 256**3] * operations_for(DEVICE).tuning.has_fp8
    assert [row["tera_a_second"] for row in tables["ceilings"]] == pytest.approx([8 * n / 4e9 for n in amounts])

    rows = tables["shares of the ceilings"]
    passes = {key: list(group) for key, group in itertools.groupby(rows, lambda row: (row["workload"], row["pass"]))}
    assert list(passes) == [("text", "step"), ("an edit", "step"), ("an edit", "prefill")]
    *kernels, rest, whole, untimed = passes["an edit", "step"]
    assert (sum(row["ms"] for row in kernels), rest["ms"], whole["ms"]) == (50, 51, 101)  # 50 calls, and the gaps
    assert untimed["ms"] == 4
    assert [row["ms_over"] for row in kernels] == sorted((row["ms_over"] for row in kernels), reverse=True)
    assert all(list(row) == list(rows[0]) for row in rows)
