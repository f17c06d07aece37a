"""Sizes by hand, in GiB: the weights are 6.76, a 1024² reference's prefix is 1, and a 1024² pass needs about 0.25."""

import json
import subprocess
import sys

import pytest

EDIT = {"references": 2}
SCENARIOS = {
    "roomy": {"free_gib": 23, "jobs": [EDIT | {"prompts": 2}] * 2},
    "8 GB": {"free_gib": 7, "jobs": [EDIT, EDIT | {"evict": True}, EDIT, {"side": 256}, {"references": 10}, {}]},
    "12 GB": {"free_gib": 11, "jobs": [EDIT] * 2 + [EDIT | {"cache": "cpu"}]},
    "reserved": {"free_gib": 11, "reserve_gib": 5, "state": "LOW_VRAM", "jobs": [EDIT]},
    "no VRAM": {"free_gib": 11, "state": "NO_VRAM", "jobs": [EDIT]},
    "on the GPU": {"free_gib": 8, "jobs": [EDIT | {"cache": "gpu", "prompts": 2}] * 3},
    "ControlNet": {"free_gib": 7, "jobs": [{"side": 128, "controlnet": True}]},
}
SHORT_OF_A_BLOCK = {f"{n / 50} GiB": {"free_gib": n / 50, "jobs": [{"prompts": 2}] * 2} for n in range(300, 311)}


@pytest.fixture(scope="module")
def jobs(elsewhere):
    command = [sys.executable, "-m", "quickdit.tests.support.pretend_card", json.dumps(SCENARIOS | SHORT_OF_A_BLOCK)]
    return json.loads(subprocess.check_output(command, **elsewhere).splitlines()[-1])


def column(rows, name):
    return [row[name] for row in rows]


def test_what_fits_stays(jobs):
    assert column(jobs["roomy"], "weights") + column(jobs["12 GB"], "weights") == pytest.approx([6.76] * 5, abs=0.01)
    assert column(jobs["roomy"], "prefix") + column(jobs["12 GB"], "prefix") == pytest.approx(
        [4.1, 4.1, 2.1, 2.1, 0], abs=0.1
    )
    assert column(jobs["roomy"], "prefills") + column(jobs["12 GB"], "prefills") == [2, 0, 1, 0, 0]


def test_a_small_card_is_used_and_keeps_room_for_each_job(jobs):
    assert column(jobs["8 GB"], "prefills") == [1, 0, 0, 1, 1, 0]
    for job, tokens in zip(jobs["8 GB"], [8392, 8392, 8392, 65536, 41160, 4096], strict=True):
        needed = 0.4 + 0.25 * tokens / 4096
        assert needed < job["free"] < needed + 1.2


def test_short_prompts_do_not_stream_beside_the_weights(jobs):
    """The least that ComfyUI keeps free for any job has room for them. Each is padded to 256 tokens, of 256 KiB."""
    rows = [job for name in SHORT_OF_A_BLOCK for job in jobs[name]]
    assert max(column(rows, "weights")) < 6
    assert column(rows, "prefix") == pytest.approx([0.125] * len(rows), abs=0.005)


def test_comfyuis_flags_are_honoured(jobs):
    assert 5.25 < jobs["reserved"][0]["free"] < 6.5
    assert (jobs["no VRAM"][0]["weights"], jobs["no VRAM"][0]["prefix"]) == (0, 0)


def test_on_the_gpu_the_prefixes_come_before_the_weights(jobs):
    assert column(jobs["on the GPU"], "prefix") == pytest.approx([4.1] * 3, abs=0.1)
    assert column(jobs["on the GPU"], "prefills") == [2, 0, 0]


def test_controlnets_reload_leaves_the_job_its_room(jobs):
    assert jobs["ControlNet"][0]["free"] > 3.5  # ours for 16,584 tokens, and 2.1 for its own blocks
