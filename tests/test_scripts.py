"""The README's commands, with a set-up that only prints what it is asked for."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).resolve().parents[1] / "scripts"
MODULES = {"generate": "quickdit.cli generate", "compare": "quickdit.bench.compare"}


@pytest.mark.parametrize(
    "script, options, extras",
    [
        ("generate", ["a red circle", "-o", "out.png"], ""),
        ("generate", ["a red circle", "--models", "folder"], ""),
        ("generate", ["a fox", "--model", "qwen-image-2.1"], "[pipeline]"),
        ("generate", ["--prompts", "prompts.txt", "--ray", "local"], "[ray]"),
        ("generate", ["--ray=local", "--prompts=prompts.txt", "--model=qwen-image-2.1"], "[pipeline,ray]"),
        ("compare", ["a.safetensors"], "[compare]"),
        ("compare", ["--pictures"], "[pipeline]"),
    ],
)
def test_a_script_installs_only_the_extras_that_its_options_need(script, options, extras):
    program = (
        "import runpy, sys, types; sys.modules['environment'] = types.SimpleNamespace(install=print, python=print);"
        f"runpy.run_path({str(SCRIPTS / f'{script}.py')!r})"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, *options], text=True)
    assert printed.splitlines() == [extras, f"-m {MODULES[script]} {' '.join(options)}"]
