"""One place for each thing, in plain words."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from quickdit.engine.formats import QUANTIZED

ROOT = Path(__file__).resolve().parents[1]
PRODUCT = ("kernels", "engine", "demo", "commands", "nodes", "pipeline")
NEW_PRECISION = """
from dataclasses import dataclass

from .int8 import RotatedInt8


@dataclass(frozen=True)
class Another(RotatedInt8):
    NAME, TOOLTIP, FALLBACK = "another", "is a test.", RotatedInt8
"""


def trees(*folders):
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        yield path.relative_to(ROOT).as_posix(), ast.parse(path.read_text(encoding="utf-8"))


def imported(tree):
    """Every part of every name."""
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    names = [name for node in nodes for name in (getattr(node, "module", None), *(x.name for x in node.names)) if name]
    return {part for name in names for part in name.split(".")}


def texts(tree):
    """Without docstrings."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in docstrings)
    return {node.value for node in constants if isinstance(node.value, str)}


def test_memory_and_files_know_no_model():
    for path, tree in trees("engine/memory", "engine/files", "engine/formats", "engine/doctor"):
        assert not imported(tree) & {"qwen_image21", "families"}, path
        assert not re.search("qwen|ltx|transformer_blocks|txt_in|patchify", ast.unparse(tree), re.I), path


def test_only_the_pipeline_imports_diffusers_and_ray():
    """And the demo's training."""
    optional = {"diffusers", "peft", "accelerate", "ray"}
    importing = {path for path, tree in trees(*PRODUCT) if imported(tree) & optional}
    assert {path for path in importing if not path.startswith("pipeline/")} == {"demo/train.py"}


def test_imports_go_one_way_from_the_pipeline():
    assert [path for path, tree in trees("nodes", "engine", "kernels") if "pipeline" in imported(tree)] == []
    assert [path for path, tree in trees("pipeline") if imported(tree) & {"nodes", "comfy"}] == []


def test_only_the_benchmarks_tests_import_it():
    """And those that hold the released flags of `scripts/compare.py`."""
    folders = {path.split("/")[1] for path, tree in trees("tests") if "bench" in imported(tree)}
    assert folders == {"bench", "released"}


def test_only_its_own_folder_names_a_precision():
    classes = {precision.__name__ for precision in QUANTIZED.values()}
    naming = {path for path, tree in trees(*PRODUCT) if texts(tree) & QUANTIZED.keys() or imported(tree) & classes}
    # The Cache node's `dtype` has a choice of that name too.
    assert {path for path in naming if not path.startswith("engine/formats/")} == {"nodes/qwen_image21/prefix_cache.py"}


def test_a_new_file_and_one_entry_add_a_precision(checkpoint, tmp_path):
    for name in (*PRODUCT, "cli.py", "__init__.py"):
        (tmp_path / "quickdit").mkdir(exist_ok=True)
        (shutil.copytree if name in PRODUCT else shutil.copy)(ROOT / name, tmp_path / "quickdit" / name)
    (formats := tmp_path / "quickdit" / "engine" / "formats").joinpath("another.py").write_text(NEW_PRECISION)
    listed = re.sub(
        r"(_ALL: .*)\]", r"from .another import Another\n\1, Another]", (formats / "__init__.py").read_text()
    )
    (formats / "__init__.py").write_text(listed)
    commands = [
        ["generate", "a red circle", "--steps", "1", "--precision", "another"],
        ["convert", str(checkpoint), "new.safetensors", "--precision", "another"],
        ["plan", "model", "--precision", "another"],
        ["doctor"],
    ]
    script = f"from quickdit.cli import main; assert not any(map(main, {json.dumps(commands)}))"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "precision another" in result.stderr and "another: runs as another" in result.stdout


@pytest.mark.parametrize("word", ["host", "stock", "twin", "prefix", "shelf", "parcel", "outline", "tally", "panel"])
def test_users_are_spared_our_own_words(word):
    pages = [ROOT / "README.md", ROOT / "docs" / "troubleshooting.md", *(ROOT / "web" / "docs").glob("*.md")]
    sentences = [text for _, tree in trees(*PRODUCT, "workflows") for text in texts(tree) if " " in text]
    sentences += [line for page in pages for line in page.read_text(encoding="utf-8").splitlines()]
    # A Python caller has an argument named `prefix`.
    assert [text for text in sentences if re.search(rf"\b{word}s?\b(?! must come)", text, re.I)] == []
