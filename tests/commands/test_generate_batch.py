import json
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from quickdit.cli import main
from quickdit.engine.hub.atomic_write import sole_writer
from quickdit.pipeline import demo_renderer, worker
from quickdit.pipeline.pictures import write_whole
from quickdit.tests.support.batches import COMMAND, contents, wait_for_pictures, write_prompts
from quickdit.tests.support.judge import describe

FILE, OUT = Path("prompts.jsonl"), Path("out")
BATCH = ["generate", "--prompts", str(FILE), "--steps", "1"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def calls(monkeypatch):
    """The loads of the model, and the seeds that it drew."""
    seen, load, draw = [], demo_renderer.load_denoiser, demo_renderer.draw
    monkeypatch.setattr(demo_renderer, "load_denoiser", lambda *a, **k: seen.append("load") or load(*a, **k))
    monkeypatch.setattr(demo_renderer, "draw", lambda *a: seen.append(a[3]) or draw(*a))
    return seen


def write_lines(*lines):
    FILE.write_text("\n".join(map(json.dumps, lines)))


def test_a_batch_loads_once_and_draws_what_single_commands_draw(calls, capsys):
    requests = write_prompts(FILE, 3)
    assert main([*BATCH, "--steps", "8"]) == 0
    assert calls == ["load", 0, 1, 2] and "3/3" in capsys.readouterr().err
    assert [describe(np.array(Image.open(path)) / 255) for path in sorted(OUT.iterdir())] == requests
    assert main(["generate", "a {} {} on a {} background".format(*requests[1]), "--seed", "1", "--steps", "8"]) == 0
    assert Path("out.png").read_bytes() == (OUT / "00002.png").read_bytes()


def test_run_again_it_draws_only_what_is_missing_or_damaged(calls):
    write_prompts(FILE, 5)
    assert main(BATCH) == 0
    whole, calls[:] = contents(OUT), []
    assert main(BATCH) == 0 and calls == []
    (OUT / "00001.png").rename(OUT / "00001.png.part")
    (OUT / "00003.png").write_bytes(whole["00003.png"][:-40])
    (OUT / "00004.png").write_bytes(whole["00004.png"][:-99] + bytes(9) + whole["00004.png"][-90:])
    assert main(BATCH) == 0
    assert calls == ["load", 0, 2, 3] and contents(OUT) == whole


@pytest.mark.parametrize(
    "change",
    [
        *({"prompt": "a blue cross"}, {"seed": 2}, {"references": []}, "other reference"),
        *(["--steps", "2"], ["--precision", "exact"], ["--attention", "exact"]),
    ],
    ids=str,
)
def test_a_picture_of_other_settings_is_never_taken_for_done(change, caplog):
    line = {"prompt": "a red cross", "seed": 1, "references": ["in.png"]}
    Image.new("RGB", (64, 64), "white").save("in.png")
    write_lines(line)
    assert main(BATCH) == 0
    before = contents(OUT)
    if change == "other reference":
        Image.new("RGB", (64, 64), "black").save("in.png")
    write_lines(line | change if isinstance(change, dict) else line)
    command = BATCH + change if isinstance(change, list) else BATCH
    assert main(command) == main([*command, "-o", "fresh"]) == 0
    assert contents(OUT) == contents(Path("fresh")) != before
    assert "other settings, and are drawn again: 00001.png" in caplog.text


def test_a_job_that_fails_is_listed_and_stops_no_other(calls, caplog, capsys):
    Image.effect_noise((64, 64), 50).save("cut.png")
    Path("cut.png").write_bytes(Path("cut.png").read_bytes()[:200])
    (OUT / "00003.png").mkdir(parents=True)
    write_lines(*({"prompt": "a cross", "seed": n, "references": ["cut.png"] * (n == 1)} for n in range(4)))
    assert main(BATCH) == 1
    assert "2 of 4 pictures failed: 00002.png, 00003.png" in capsys.readouterr().err
    assert "00002.png failed: cannot read cut.png" in caplog.text and "00003.png failed" in caplog.text
    assert sorted(path.name for path in OUT.iterdir() if path.is_file()) == ["00001.png", "00004.png"]


def test_a_lost_gpu_stops_the_batch(monkeypatch, capsys):
    write_prompts(FILE, 3)
    monkeypatch.setattr(demo_renderer, "draw", lambda *_: 1 / 0)
    monkeypatch.setattr(worker, "has_lost_context", lambda _: True)
    assert main(BATCH) == 1
    assert "CUDA stopped working" in capsys.readouterr().err and not contents(OUT)


def test_another_programs_picture_and_another_batchs_folder_are_left_alone(calls, capsys):
    write_prompts(FILE, 2)
    OUT.mkdir()
    with sole_writer(OUT / "pictures"):
        assert main(BATCH) == 1
    assert "another process is writing" in capsys.readouterr().err
    Image.new("RGB", (8, 8)).save(OUT / "00002.png")
    before = contents(OUT)
    assert main(BATCH) == 1
    assert "00002.png, which another program made" in capsys.readouterr().err
    assert contents(OUT) == before and calls == []


@pytest.mark.parametrize(
    "options, message",
    [
        ([], "either a prompt or --prompts"),
        (["a cross", "--prompts", "good"], "either a prompt or --prompts"),
        (["a cross", "--ray", "local"], "--ray works only with --prompts"),
        (["a cross", "--lora", "a.safetensors"], "--lora works only with --model"),
        (["a cross", "--size", "128"], "draws only 64x64"),
        (["--prompts", "good", "--workers", "2"], "--workers works only with --ray"),
        (["--prompts", "good", "-o", "a.png"], "must name a folder"),
        (["--prompts", "good", "-o", "out.png"], "must name a folder"),
        (["--prompts", "good", "--reference", "missing.png"], "quickdit: cannot read missing.png"),
        (["--prompts", "missing"], "missing"),
        (["--prompts", "bad"], "line 2: the demo model draws only"),
    ],
)
def test_a_mistake_is_found_before_anything_is_loaded_or_made(options, message, calls, capsys):
    Path("good").write_text("a cross")
    Path("bad").write_text('{"prompt": "a cross"}\n{"prompt": "a cross", "size": 512}')
    assert main(["generate", *options]) == 1
    assert message in capsys.readouterr().err
    assert calls == [] and sorted(path.name for path in Path().iterdir()) == ["bad", "good"]


def test_a_write_that_fails_leaves_the_old_picture_and_nothing_else(monkeypatch):
    write_whole(b"old", Path("a.png"))
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_whole(b"new", Path("a.png"))
    assert contents(Path()) == {"a.png": b"old"}


@pytest.mark.slow
def test_a_thousand_prompts_keep_memory_flat_and_survive_a_kill(elsewhere, tmp_path):
    write_prompts(FILE, 1000)
    command = [*COMMAND, "generate", "--prompts", tmp_path / FILE, "--steps", "1", "-o"]
    options, ram = elsewhere | {"stderr": subprocess.DEVNULL}, []
    options["env"] = options["env"] | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen([*command, tmp_path / "unbroken"], **options) as process:
        for count in (100, 950):
            wait_for_pictures(Path("unbroken"), count, process)
            ram.append(psutil.Process(process.pid).memory_info().rss)
    print(f"RAM after 100 and 950 pictures: {ram[0] / 2**20:.1f} and {ram[1] / 2**20:.1f} MiB")
    assert process.returncode == 0
    assert ram[1] - ram[0] < 850 * 64 * 64 * 4 / 2  # half of what keeping the pictures would take

    with subprocess.Popen([*command, tmp_path / OUT], **options) as process:
        wait_for_pictures(OUT, 500, process)
        process.kill()
    written = {path: path.stat().st_mtime_ns for path in OUT.glob("*.png")}
    assert 500 <= len(written) < 1000
    subprocess.run([*command, tmp_path / OUT], check=True, **options)
    assert len(contents(OUT)) == 1000 and contents(OUT) == contents(Path("unbroken"))
    assert {path: path.stat().st_mtime_ns for path in written} == written
