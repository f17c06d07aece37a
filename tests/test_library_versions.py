"""Beside the libraries that a user's ComfyUI has, be they older than the tests' or later."""

import os
import shutil
import subprocess
from pathlib import Path

import huggingface_hub
import pytest

from quickdit.tests.support import shipped
from quickdit.tests.support.comfyui import ComfyUI
from quickdit.tests.support.fake_hub import REPO, REVISION, FakeHub, sha256
from quickdit.tests.support.judge import describe
from quickdit.tests.support.overlay import Overlay
from quickdit.tests.support.small_jobs import graph
from quickdit.tests.support.workflows import node

pytestmark = pytest.mark.slow
ROOT = Path(__file__).resolve().parents[1]
OLDER = {
    "the oldest that ComfyUI allows": {"transformers": "4.50.3", "huggingface-hub": "0.26.0", "safetensors": "0.4.3"},
    "transformers 4.57": {"transformers": "4.57.1", "huggingface-hub": "0.36.0", "safetensors": "0.7.0"},
}


@pytest.fixture(scope="module", params=OLDER.values(), ids=OLDER)
def installed(request, tmp_path_factory):
    """An older environment after ComfyUI-Manager has installed QuickDiT, and the versions that it had before."""
    overlay = Overlay(tmp_path_factory.mktemp("environment"))
    overlay.install(*(f"{name}=={version}" for name, version in request.param.items()))
    before = overlay.versions()
    assert before.items() >= request.param.items()
    for line in (ROOT / "requirements.txt").read_text(encoding="utf-8").splitlines():
        if line and not line.startswith("#"):
            overlay.install(line)
    return overlay, before


def test_no_requirement_changes_a_package_that_was_there(installed):
    overlay, before = installed
    after = overlay.versions()
    assert {name: (version, after.get(name)) for name, version in before.items() if after.get(name) != version} == {}


def test_an_older_comfyui_starts_and_draws_the_demo(installed, comfyui_path, tmp_path):
    with ComfyUI(tmp_path, python=installed[0].python) as comfyui:
        assert describe(comfyui.run(shipped.api_format(shipped.DEMO)).pictures()[0]) == shipped.DEMO_PICTURE


def test_an_older_hub_resumes_downloads_and_names_faults(installed, tmp_path):
    # Many GPU clouds set it, and older hubs then write to the file by themselves.
    environment = os.environ | {"HF_HUB_ENABLE_HF_TRANSFER": "1"}
    # An older hub retries a status 500 for 20 s.
    tests = ["tests/commands/test_download.py", "-k", "resume or progress or (fault_is_named and not 500)"]
    # The borrowed hub announces a pytest plugin that the older one lacks.
    options = ["--disable-plugin-autoload", "-p", "no:cacheprovider", "--basetemp", tmp_path]
    subprocess.run([installed[0].python, "-I", "-m", "pytest", *options, *tests], cwd=ROOT, env=environment, check=True)


@pytest.mark.parametrize("name, resumes", [("http_get", False), ("_tqdm_bar", True)])
def test_a_later_hub_without_a_private_name_still_downloads(comfyui_path, checkpoint, tmp_path, name, resumes):
    later = shutil.copytree(Path(huggingface_hub.__file__).parent, tmp_path / "libraries" / "huggingface_hub")
    for path in later.rglob("*.py"):
        if name in (source := path.read_text(encoding="utf-8")):
            path.write_text(source.replace(name, "renamed"), encoding="utf-8")
    content, pin = checkpoint.read_bytes(), sha256(checkpoint.read_bytes())
    inputs = {"repo": REPO, "file": "a.safetensors", "revision": REVISION, "sha256": pin}
    job = graph() | {"model": node("QuickDiTHubLoader", model="custom", precision="exact", attention="auto", **inputs)}

    with (
        FakeHub() as hub,
        ComfyUI(tmp_path / "base", [], hub.environment | {"PYTHONPATH": str(later.parent)}) as comfyui,
    ):
        hub.files["a.safetensors"] = content
        (folder := comfyui.models / REPO / pin[:12]).mkdir(parents=True)
        (folder / f"a.safetensors.{pin[:12]}.part").write_bytes(content[:1000])
        if not resumes:
            hub.fault = "cut"
            assert "cannot reach Hugging Face" in comfyui.run(job).error
        result = comfyui.run(job)
    assert result.latent().isfinite().all()
    assert [path.read_bytes() for path in folder.iterdir()] == [content]
    assert hub.requests[-1] == ("GET", "a.safetensors", "bytes=1000-" if resumes else None, "Bearer hf_notarealtoken")
    assert ("model", len(content), len(content)) in result.progress
    assert ("cannot resume downloads" in result.texts["model"]) != resumes
    assert "hf_notarealtoken" not in comfyui.log()
