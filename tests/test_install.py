"""As users install it, away from the checkout. Node tests run a clone in `custom_nodes` under another name."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from quickdit.cli import main
from quickdit.tests.support.judge import describe

ROOT = Path(__file__).resolve().parents[1]
PRODUCT = ("commands", "demo", "engine", "kernels", "nodes", "pipeline")


def pip(*arguments):
    subprocess.run([sys.executable, "-I", "-m", "pip", "--quiet", *arguments, "--no-deps"], check=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed, since building writes into it."""
    folder = tmp_path_factory.mktemp("source") / "Some-Clone"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m all"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", pytest.param("git URL", marks=pytest.mark.slow)])
def test_an_installed_copy_is_whole_and_draws(repository, tiny_pipeline, pytestconfig, tmp_path, source):
    site, package = tmp_path / "site", f"git+{repository.as_uri()}"
    if source == "wheel":
        pip("wheel", "--wheel-dir", tmp_path, repository)
        (package,) = tmp_path.glob("*.whl")
    pip("install", "--target", site, package)
    files = [path.relative_to(repository) for name in PRODUCT for path in (repository / name).rglob("*.*")]
    assert [path for path in files if not (site / "quickdit" / path).exists()] == []

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    where = subprocess.check_output([sys.executable, "-c", "import quickdit; print(quickdit.__file__)"], **options)
    assert Path(where.strip()).is_relative_to(site)
    command = shutil.which("quickdit", path=site / "bin")
    subprocess.run([command, "generate", "a red circle on a black background", "--steps", "12"], check=True, **options)
    assert describe(np.array(Image.open(tmp_path / "out.png")) / 255) == ("red", "circle", "black")
    if pytestconfig.getoption("--slow"):
        request = ["generate", "a red fox", "--model", str(tiny_pipeline), "--size", "64", "--steps", "2", "-o"]
        subprocess.run([command, *request, "fox.png"], check=True, **options)
        assert main([*request, str(tmp_path / "expected.png")]) == 0
        assert np.abs(np.int16(Image.open(tmp_path / "fox.png")) - Image.open(tmp_path / "expected.png")).max() <= 1
