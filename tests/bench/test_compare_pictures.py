"""`scripts/compare.py --pictures` on the tiny pipeline. Times come from a clock that only counts."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import QwenImage21Pipeline
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from quickdit import __version__, cli
from quickdit.bench import compare_pictures, picture_column
from quickdit.bench.compare import main
from quickdit.kernels.gpu import TUNINGS
from quickdit.kernels.operations import twins
from quickdit.pipeline import diffusers_renderer
from quickdit.tests.support.devices import DEVICE
from quickdit.tests.support.fake_hub import REPO
from quickdit.tests.support.oracle import fuse_mlp
from quickdit.tests.support.pipeline_hub import serving_pipeline
from quickdit.tests.support.random_weights import quantized_by_kitchen

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="each GPU has its own list of precisions")
SMALL = ["--size", "96x64", "--steps", "2"]
# The process of int8 is killed, and no process can import comfy-kitchen.
SITE = """
import os, sys
sys.modules["comfy_kitchen"] = None
if "--multiprocessing-fork" in sys.orig_argv:
    from quickdit.pipeline import worker
    start = worker.Worker.__init__
    worker.Worker.__init__ = lambda self, recipe: os._exit(1) if recipe.precision == "int8" else start(self, recipe)
"""


@pytest.fixture(autouse=True)
def renders(tmp_path, monkeypatch):
    """Every column in this process, with small references. Gives (precision, references, picture) for each render."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(picture_column, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor())
    call, render, seen = QwenImage21Pipeline.__call__, diffusers_renderer.DiffusersRenderer.render, []
    monkeypatch.setattr(QwenImage21Pipeline, "__call__", lambda *a, **k: call(*a, **k, output_resolution=64))

    def watched(self, job, references, on_step):
        picture, ran = render(self, job, references, on_step)
        seen.append((ran["precision"], references, picture))
        return picture, ran

    monkeypatch.setattr(diffusers_renderer.DiffusersRenderer, "render", watched)
    return seen


def table(printed):
    """By prompt and precision."""
    lines = printed[printed.index("| prompt |") :].split("\n\n")[0].splitlines()
    names, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {(row[0], row[1]): dict(zip(names, row, strict=True)) for row in rows}


def compared(capsys, model, *options):
    main([*map(str, options), "--pictures", "--model", str(model), *SMALL])
    printed = capsys.readouterr().out
    return table(printed), printed


def on_white(picture):
    colour, alpha = np.split(np.array(picture) / 255, [3], axis=2)
    return (255 * (colour * alpha + 1 - alpha)).round().astype(np.uint8)


def places_of(picture, sheet):
    windows = np.lib.stride_tricks.sliding_window_view(sheet, picture.shape)[:, :, 0]
    corners = np.argwhere((windows[:, :, 0, 0] == picture[0, 0]).all(-1))
    return [(y, x) for y, x in corners if np.array_equal(windows[y, x], picture)]


def test_the_sheet_has_each_picture_in_its_place_and_the_psnr_is_scikit_images(tiny_pipeline, renders, capsys):
    rows, printed = compared(capsys, tiny_pipeline, "--precision", "INT4", "int4")
    assert [precision for precision, *_ in renders] == ["exact"] * 4 + ["int4"] * 4
    pictures, sheet = [on_white(picture) for *_, picture in renders], np.array(Image.open("compare.png"))[..., :3]
    for prompt, exact, int4 in zip(("text", "face", "faces", "edit"), pictures, pictures[4:], strict=False):
        assert float(rows[prompt, "int4"]["psnr_db"]) == pytest.approx(peak_signal_noise_ratio(exact, int4), abs=0.01)
    places = [place for picture in pictures for place in places_of(picture, sheet)]
    tops, lefts = (sorted(set(side)) for side in zip(*places, strict=True))
    assert places == [(top, left) for left in lefts for top in tops] and len(places) == 8
    assert [references for _, references, _ in renders] == [[], [], [], [renders[0][2]]] * 2
    assert f"QuickDiT {__version__} on the cpu" in printed and "is quantized" not in printed


def test_a_picture_is_that_of_generate(tiny_pipeline, renders, capsys):
    compared(capsys, tiny_pipeline, "--precision", "int8")
    command = ["generate", picture_column.PROMPTS["face"], "--seed", "1", "--model", str(tiny_pipeline), *SMALL]
    assert cli.main(command) == 0
    assert np.array_equal(Image.open("out.png"), renders[5][2])


def test_the_time_leaves_out_all_that_comes_before_the_first_steps_end(tiny_pipeline, monkeypatch, capsys):
    ends = itertools.accumulate(itertools.cycle([9000, 61]))
    monkeypatch.setattr(picture_column, "now_ms", lambda: next(ends))
    assert {row["step_ms"] for row in compared(capsys, tiny_pipeline, "--precision", "int8")[0].values()} == {"61"}


@pytest.mark.parametrize(
    "generation, expected",
    [(89, "int8 int4 int4-a4"), (90, "int8 mxfp8 int4 int4-a4"), (120, "int8 mxfp8 int4 int4-a4 nvfp4")],
)
def test_by_default_no_column_would_run_as_another(generation, expected, tiny_pipeline, monkeypatch, capsys):
    monkeypatch.setattr(compare_pictures, "CPU", TUNINGS[generation])
    drawn = picture_column.Drawn(Image.new("RGBA", (96, 64)), 1.0)
    column = picture_column.Column(dict.fromkeys(picture_column.PROMPTS, drawn), [])
    monkeypatch.setattr(compare_pictures, "draw_column", lambda *_: column)
    rows, _ = compared(capsys, tiny_pipeline)
    assert [precision for prompt, precision in rows if prompt == "text"] == ["exact", *expected.split()]


def test_another_precision_that_ran_and_a_quantized_file_are_told(tiny_pipeline, weights, saved, monkeypatch, capsys):
    monkeypatch.setattr("quickdit.engine.qwen_image21.loading.operations_for", lambda device: twins(TUNINGS[89]))
    path = saved(quantized_by_kitchen(fuse_mlp(weights)))
    rows, printed = compared(capsys, tiny_pipeline, path, "--precision", "mxfp8")
    assert rows["edit", "mxfp8"]["ran_as"] == "int8" and "\nmxfp8: QuickDiT runs mxfp8 as int8" in printed
    assert "The file is quantized" in printed


def fail_to_load(monkeypatch, *precisions):
    def load(path, precision, *arguments, real=diffusers_renderer.load_transformer, **options):
        if precision in precisions:
            raise torch.OutOfMemoryError
        return real(path, precision, *arguments, **options)

    monkeypatch.setattr(diffusers_renderer, "load_transformer", load)


def test_without_exact_the_rest_is_drawn_from_one_reference(tiny_pipeline, renders, monkeypatch, capsys):
    fail_to_load(monkeypatch, "exact")
    rows, printed = compared(capsys, tiny_pipeline, "--precision", "int8", "int4")
    assert [rows["edit", name]["fault"] for name in ("exact", "int8", "int4")] == ["out of memory", "", ""]
    assert not any(row["psnr_db"] for row in rows.values()) and Path("compare.png").exists()
    assert renders[3][1] == renders[7][1] == [renders[0][2]] and '"text" of int8' in printed


def test_a_picture_that_fails_costs_only_itself(tiny_pipeline, monkeypatch, capsys):
    monkeypatch.setitem(picture_column.PROMPTS, "face", None)
    rows, _ = compared(capsys, tiny_pipeline, "--precision", "int8")
    assert [key for key, row in rows.items() if row["fault"]] == [("face", "exact"), ("face", "int8")]


def test_with_no_picture_there_is_no_sheet(tiny_pipeline, monkeypatch, capsys):
    fail_to_load(monkeypatch, "exact", "int8")
    with pytest.raises(SystemExit, match="every picture failed"):
        compared(capsys, tiny_pipeline, "--precision", "int8")
    assert "out of memory" in capsys.readouterr().out and not Path("compare.png").exists()


@pytest.mark.slow
def test_a_killed_process_costs_its_own_column_and_none_needs_comfy_kitchen(tiny_pipeline, elsewhere, tmp_path):
    Path("sitecustomize.py").write_text(SITE)
    command = [sys.executable, "-m", "quickdit.bench.compare", "--pictures", "--model", tiny_pipeline, *SMALL]
    environment = elsewhere["env"] | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{elsewhere['cwd']}"}
    rows = table(subprocess.check_output([*command, "--precision", "int8", "mxfp8"], env=environment, text=True))
    assert "died" in rows["text", "int8"]["fault"] and float(rows["edit", "mxfp8"]["psnr_db"]) > 0


@pytest.fixture
def hub(tiny_pipeline, sharded, monkeypatch, tmp_path):
    transformers = {f"transformer/{path.name}": path.read_bytes() for path in sharded.iterdir()}
    transformers["diffusion_models/int8.safetensors"] = b"what generate would take"
    with serving_pipeline(tiny_pipeline, transformers, "int8", tmp_path, monkeypatch) as hub:
        yield hub


def test_by_default_it_downloads_the_pipelines_own_transformer_and_tells_the_licence(hub, capsys):
    main(["--pictures", "--models", "models", *SMALL, "--precision", "int8"])
    printed = capsys.readouterr()
    assert printed.err.count(f"under the Test License of https://huggingface.co/{REPO}") == 2
    assert not any(row["fault"] for row in table(printed.out).values())
    assert f"Transformer: {REPO}/transformer" in printed.out
    assert not [name for _, name, *_ in hub.requests if "int8" in name]


@pytest.mark.parametrize(
    "options, message",
    [
        ([], "give a FILE, or --pictures"),
        (["a.safetensors", "--size", "512"], "--size works only with --pictures"),
        (["--pictures", "--steps", "1"], "must be from 2"),
        (["--pictures", "--size", "1000"], "such as 992x992"),
        (["--pictures", "-o", "missing/sheet.png"], "does not exist"),
        (["--pictures", "-o", "sheet.txt"], "must name a picture file"),
        (["--pictures", "missing.safetensors"], "does not exist"),
    ],
)
def test_a_mistake_is_told_before_any_download(hub, options, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(options)
    assert message in f"{stop.value}{capsys.readouterr().err}" and not hub.requests
