"""A Python environment with some packages of its own, which borrows all others, torch above all, from the tests'."""

import json
import os
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

_VERSIONS = """
import json
from importlib import metadata
print(json.dumps({found.name: metadata.version(found.name) for found in metadata.distributions()}))
"""


class Overlay:
    """pip counts a borrowed package as installed, and never removes one: an upgrade lands here and hides it."""

    def __init__(self, folder):
        venv.create(folder)
        self.python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()), encoding="utf-8")

    def install(self, *requirements):
        command = [self.python, "-I", "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
        subprocess.run([*command, *requirements], check=True)

    def versions(self):
        found = json.loads(subprocess.check_output([self.python, "-I", "-c", _VERSIONS]))
        return {name.lower().replace("_", "-"): version for name, version in found.items()}
