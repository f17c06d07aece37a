import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from quickdit.tests.support.comfyui import JOB_SECONDS, ROOT, free_port
from quickdit.tests.support.judge import describe
from quickdit.tests.support.programs import needed


def test_the_manuals_commands_fetch_the_picture(comfyui_path, tmp_path):
    for program in ("bash", "curl", "jq"):
        needed(program)
    page = (ROOT / "docs" / "headless.md").read_text(encoding="utf-8")
    commands = "".join(re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL))

    # A ComfyUI folder of our own, so that nothing is written to the real one.
    (tmp_path / "main.py").symlink_to(Path(comfyui_path, "main.py"))
    (tmp_path / "custom_nodes").mkdir()
    (tmp_path / "custom_nodes" / "QuickDiT").symlink_to(ROOT, target_is_directory=True)
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PORT": str(free_port()),
        "OPTIONS": "--cpu --base-directory . --database-url sqlite:///:memory: --disable-api-nodes",
        "no_proxy": "127.0.0.1",
    }
    options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(["bash", "-e", "-o", "pipefail", "-c", commands], **options) as shell:
        try:
            printed, _ = shell.communicate(timeout=JOB_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):  # the server outlives a command that fails
                os.killpg(shell.pid, signal.SIGKILL)

    assert (shell.returncode, printed) == (0, "success\n"), (tmp_path / "comfyui.log").read_text()
    assert describe(np.array(Image.open(tmp_path / "picture.png")) / 255) == ("blue", "cross", "grey")
