"""ruff, mypy and the tests, with their set-up. Arguments go to pytest: --slow adds the slow checks."""

import shutil
import sys
import tempfile
from pathlib import Path

import environment
from environment import ROOT, python

environment.install_for_development()
python("-m", "ruff", "check", ".", cwd=ROOT)
python("-m", "ruff", "format", "--check", ".", cwd=ROOT)
with tempfile.TemporaryDirectory() as folder:
    # mypy needs the package in a folder of the package's name.
    shutil.copytree(ROOT, Path(folder, "quickdit"), ignore=shutil.ignore_patterns(".*"))
    options = ["--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache"]
    python("-m", "mypy", *options, "quickdit", cwd=Path(folder))
python("-m", "pytest", "--numprocesses", "2", "--dist", "loadfile", *sys.argv[1:], cwd=ROOT)
