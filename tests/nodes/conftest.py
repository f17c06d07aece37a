import os
import shutil

import pytest

from quickdit.tests.support.host import Host


@pytest.fixture(scope="session")
def host(tmp_path_factory, checkpoint):
    if "COMFYUI_PATH" not in os.environ:
        pytest.fail("Set COMFYUI_PATH to a ComfyUI checkout, or run scripts/test.py, which fetches one.")
    # fp32 on a GPU too, so that results can be held against diffusers.
    with Host(tmp_path_factory.mktemp("comfyui"), ["--fp32-unet"]) as running:
        shutil.copy(checkpoint, running.models)
        yield running
