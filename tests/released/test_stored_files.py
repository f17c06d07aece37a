"""What users stored with a release opens whole in every later one.

Each archive in `stored` was made by running a release on a CPU, and is never made again. A later format version adds
its own beside `v1.tar.xz`, which is 7c9a1db's, and holds:

- `sharded/`: a random model as diffusers saves it: one block, a width and MLP of 256, and few values, to compress well.
- `int8.safetensors`, `mxfp8.safetensors` and `int4.safetensors`: what `quickdit convert` made of that.
- `pins.json`: the hash that `quickdit verify` printed for each of the four.
- `results.safetensors`: the inputs of `velocity` below, its result on each of the four in `exact`, and `sampled`, the
  latent that the workflow `pinned` gave in ComfyUI.
- `workflows/`: the release's own in both formats, and `pinned`, from the same writer: the loader on the int8 file
  with its pin, and the stand-in text encoder.
"""

import json
import logging
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from quickdit.cli import main
from quickdit.engine import load
from quickdit.tests.support.judge import describe
from quickdit.tests.support.measures import relative_error

VERSIONS = ["v1"]
CONVERTED = ["int8.safetensors", "mxfp8.safetensors", "int4.safetensors"]
EXACT = 3e-4  # far over what another order of fp32's sums does, and far under int8's rounding of the weights, 5e-3
QUANTIZED = 0.06  # activations are rounded too, and a release may round them in another way


@pytest.fixture(scope="module", params=VERSIONS)
def stored(request, tmp_path_factory):
    with tarfile.open(Path(__file__).with_name("stored") / f"{request.param}.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("stored"), filter="data")
    return folder


@pytest.fixture
def pins(stored):
    return read(stored / "pins.json")


@pytest.fixture
def results(stored):
    return load_file(stored / "results.safetensors")


def read(path):
    return json.loads(path.read_bytes())


def velocity(model, inputs):
    prefix = model.prefill(inputs["context"], inputs["latent"].shape[2:], [inputs["reference"]], [2])
    return model.step(prefix, inputs["latent"], 0.5).cpu()


@pytest.mark.parametrize("name", [*CONVERTED, "sharded"])
def test_a_model_opens_with_its_pin_and_holds_the_same_weights(name, stored, pins, results):
    model = load(stored / name, "exact", dtype=torch.float32, sha256=pins[name])
    assert relative_error(velocity(model, results), results[name]) < EXACT


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CONVERTED)
def test_auto_runs_a_file_in_its_own_precision_with_no_warning(name, stored, results, caplog):
    """On the CPU, since some GPUs lack a format, and say so."""
    auto, own = (velocity(load(stored / name, x, device="cpu"), results) for x in ("auto", Path(name).stem))
    assert torch.equal(auto, own)
    assert EXACT < relative_error(auto, results[name]) < QUANTIZED
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []


@pytest.mark.parametrize("name", [*CONVERTED, "sharded"])
def test_verify_gives_the_same_pin_and_the_sources(name, stored, pins, capsys):
    assert main(["verify", str(stored / name), "--sha256", pins[name]]) == 0
    output = capsys.readouterr().out
    assert output.split()[0] == pins[name]
    assert pins["sharded"] in output
    assert main(["verify", str(stored / name), "--sha256", pins[name][::-1]]) == 1


def test_the_editor_would_give_each_saved_value_to_the_same_input(stored, object_info):
    """It goes by position. The API's format goes by name, and has the nodes in the same order."""
    checked = 0
    for path in (stored / "workflows").glob("*.json"):
        nodes = [node for node in read(path)["nodes"] if node["type"] != "MarkdownNote"]
        for node, sent in zip(nodes, read(path.parent / "api" / path.name).values(), strict=True):
            if node["type"].startswith("QuickDiT"):
                info, sockets = object_info[node["type"]], {socket["name"] for socket in node["inputs"]}
                names = [name for group in ("required", "optional") for name in info["input_order"].get(group, [])]
                widgets = [name for name in names if name not in sockets]
                values = {name: value for name, value in sent["inputs"].items() if name not in sockets}
                assert dict(zip(widgets, node["widgets_values"], strict=False)) == values, path.name
                assert [x["type"] for x in node["outputs"]] == info["output"][: len(node["outputs"])], path.name
                checked += 1
    assert checked


def test_the_demos_workflow_draws(stored, comfyui):
    result = comfyui.run(read(stored / "workflows" / "api" / "quickdit_demo.json"))
    assert describe(result.pictures()[0]) == ("orange", "triangle", "white")


def test_a_workflow_opens_its_pinned_file_and_no_other(stored, results, comfyui):
    graph = read(stored / "workflows" / "api" / "pinned.json")
    loader = graph["model"]["inputs"]
    shutil.copy(stored / loader["unet_name"], comfyui.models)
    result = comfyui.run(graph)
    assert relative_error(result.latent(), results["sampled"]) < QUANTIZED
    assert result.warnings == []

    loader["unet_name"] = Path(shutil.copy(stored / "int4.safetensors", comfyui.models)).name
    assert loader["sha256"] in comfyui.run(graph).error
