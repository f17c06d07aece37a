import json
import re
from pathlib import Path

import pytest

from quickdit.engine.hub import catalog
from quickdit.engine.selection import Choices, planned_selection
from quickdit.kernels.gpu import TUNINGS
from quickdit.tests.support import shipped
from quickdit.workflows.source import files

WITH_MODELS = [name for name in shipped.NAMES if name != shipped.DEMO]


def test_the_files_are_what_their_source_gives():
    on_disk = {path: path.read_text(encoding="utf-8") for path in shipped.FOLDER.rglob("*.json")}
    assert on_disk == files.contents(), "Run scripts/workflows.py"


@pytest.mark.parametrize("name", WITH_MODELS)
def test_every_model_has_the_catalogs_link_and_hash(name):
    published = {
        Path(file["path"]).name: (f"https://huggingface.co/{repo['repo']}/resolve/{repo['revision']}/", file)
        for repo in json.loads(catalog.DATA.read_bytes())["current"]
        for file in repo["files"]
    }
    named = re.findall(r'"([^"]+\.safetensors)"', json.dumps(shipped.api_format(name)))
    assert [model["name"] for model in shipped.models(name)] == named
    for model in shipped.models(name):
        address, file = published[model["name"]]
        assert (model["url"], model["hash"]) == (address + file["path"], file["sha256"])
        assert f"{model['directory']}/{model['name']}" == file["path"]
    loader = shipped.api_format(name)["model"]["inputs"]
    assert loader["sha256"] == published[loader["unet_name"]][1]["sha256"]


def test_the_3k_clip_has_its_tokens_and_4_bit_weights_on_every_card():
    inputs = {name: node["inputs"] for name, node in shipped.api_format("quickdit_ltx_3k").items()}
    # The draft's sides are doubled. A token is 32 x 32 pixels of 8 frames, or of the first frame alone.
    width, height = (2 * inputs["latent"][side] // 32 for side in ("width", "height"))
    assert width * height * (inputs["frames"]["value"] + 7) / 8 == 178_560
    choices = Choices(inputs["model"]["precision"])
    assert {planned_selection(choices, None, tuning).precision.BITS for tuning in TUNINGS.values()} == {4}


def test_the_manual_lists_every_workflow():
    page = (shipped.FOLDER.parent / "docs" / "workflows.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\| `(quickdit_\w+)`", page, re.MULTILINE)) == shipped.NAMES


@pytest.mark.parametrize("name", shipped.NAMES)
def test_the_note_gives_the_manuals_comfyui_version_and_the_catalogs_download_size(name):
    page = (shipped.FOLDER.parent / "docs" / "workflows.md").read_text(encoding="utf-8")
    version = re.search(rf"^\| `{name}` \|.*?\| (0[.\d]+) \|", page, re.MULTILINE)[1]
    note = shipped.editor_format(name)["nodes"][-1]["widgets_values"][0]
    assert f"**ComfyUI {version}** or newer" in note
    files = [file for repo in json.loads(catalog.DATA.read_bytes())["current"] for file in repo["files"]]
    if size := sum(file["bytes"] for file in files if file["sha256"] in (x["hash"] for x in shipped.models(name))):
        assert f"The download is **{size / 1e9:.1f} GB**" in note and "press **Unpin**" in note
    else:
        assert "nothing to download" in note
