import io
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw

from quickdit.cli import main
from quickdit.pipeline import pictures
from quickdit.tests.support.judge import describe


def seen(path):
    return describe(np.array(Image.open(path).convert("RGBA")) / 255)


def test_generate_draws_with_a_progress_bar_and_says_it_is_a_demo(elsewhere, tmp_path):
    command = [sys.executable, "-m", "quickdit.cli", "generate", "a shiny blue triangle, transparent background"]
    result = subprocess.run(
        [*command, "-o", tmp_path / "out.png"], capture_output=True, text=True, check=True, **elsewhere
    )
    assert seen(tmp_path / "out.png") == ("blue", "triangle", "transparent")
    assert all(text in result.stderr for text in ("25/25", "Demo model", "cannot draw: shiny"))
    assert [path.name for path in tmp_path.iterdir()] == ["out.png"]


def test_a_path_that_a_windows_pipe_cannot_spell_is_no_failure(elsewhere, tmp_path):
    command = [sys.executable, "-m", "quickdit.cli", "generate", "a cross", "--steps", "1", "-o", tmp_path / "é图.png"]
    environment = elsewhere["env"] | {"PYTHONIOENCODING": "cp1252"}
    printed = subprocess.check_output(command, cwd=elsewhere["cwd"], env=environment, encoding="cp1252")
    assert printed.strip().endswith("é\\u56fe.png")


@pytest.mark.parametrize("name, mode", [("a.png", "P"), ("a b.JPG", "RGB"), ("a.jpeg", "CMYK"), ("a.webp", "RGBA")])
def test_a_reference_of_any_size_and_kind_is_edited_in_place(tmp_path, name, mode):
    picture, path = Image.new("RGB", (300, 200), "white"), str(tmp_path / name)
    ImageDraw.Draw(picture).rectangle((100, 50, 200, 150), (25, 180, 50))
    picture.convert(mode, dither=Image.Dither.NONE).save(path)
    assert main(["generate", "make it purple", "--reference", path, "-o", path, "--steps", "8"]) == 0
    assert seen(path) == ("purple", "square", "white")


@pytest.mark.parametrize("name, has_alpha", [("a.png", False), ("a.png", True), ("a.tif", False), ("a.pgm", False)])
def test_a_16_bit_grey_reference_is_read_as_its_8_bit_copy(tmp_path, name, has_alpha):
    grey, results = np.arange(64 * 64, dtype=np.uint16).reshape(64, 64) // 16, []
    for values, step in ((grey.astype(np.uint8), 1), (grey * 257, 257)):
        Image.fromarray(values).save(tmp_path / name, **{"transparency": 100 * step} if has_alpha else {})
        options = ["--reference", str(tmp_path / name), "-o", str(tmp_path / "out.png"), "--steps", "1"]
        assert main(["generate", *options, "make it red"]) == 0
        results.append(Image.open(tmp_path / "out.png").tobytes())
    assert results[0] == results[1]


def test_a_reference_of_floats_is_refused(tmp_path, capsys):
    Image.new("F", (64, 64), 0.5).save(path := tmp_path / "a.tif")
    assert main(["generate", "make it red", "--reference", str(path), "-o", str(tmp_path / "out.png")]) == 1
    assert "Save it as a PNG" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options, message",
    [
        (["-o", "out.txt"], "out.txt must name a picture file"),
        (["-o", "out.xbm"], "cannot write out.xbm"),
        (["-o", "missing/out.png"], "the folder missing does not exist"),
        (["--reference", "missing.png"], "missing.png"),
        (["--reference", __file__], "cannot identify image file"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_file(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["generate", "a circle", *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written_is_found_before_drawing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    assert main(["generate", "a circle", "-o", str(tmp_path / "out.png")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "may not write into" in line


def test_a_reference_may_come_through_a_pipe(tmp_path):
    Image.new("RGB", (64, 64), "green").save(tmp_path / "in.png")
    source, sink = os.pipe()
    os.write(sink, (tmp_path / "in.png").read_bytes())
    os.close(sink)
    for reference, output in ((f"/dev/fd/{source}", "a.png"), (str(tmp_path / "in.png"), "b.png")):
        assert main(["generate", "red", "--reference", reference, "-o", str(tmp_path / output), "--steps", "1"]) == 0
    os.close(source)
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "TGA", "GIF", "JPEG", "MPO", "BMP", "DIB", "PPM", "PCX"])
def test_what_is_transparent_never_shows_the_colour_beneath_it(kind):
    content = pictures.encode(Image.new("RGBA", (32, 32), (255, 0, 255, 0)), kind, {})
    pixel = Image.open(io.BytesIO(content)).convert("RGBA").getpixel((0, 0))
    assert pixel[3] == 0 or pixel == (255, 255, 255, 255)
