"""The official templates were saved by the ComfyUI that users run, so they show its nodes' signatures."""

import json
from collections import defaultdict
from importlib.resources import files

import pytest

from quickdit.tests.support import shipped

TEMPLATES = files("comfyui_workflow_templates_json") / "templates"
EDITOR_WIDGETS = {"control_after_generate", "fixed", "upload"}
COUNTERPARTS = {
    "quickdit_text_to_image": "image_qwen_image_2_1_t2i",
    "quickdit_transparent": "image_qwen_image_2_1_t2i",
    "quickdit_fastest": "image_qwen_image_2_1_t2i",
    "quickdit_low_vram": "image_qwen_image_2_1_t2i",
    "quickdit_turbo": "image_qwen_image_2_1_turbo_t2i",
    "quickdit_edit": "image_qwen_image_2_1_image_edit",
    "quickdit_remove_background": "image_qwen_image_2_1_background_removal",
    "quickdit_ltx_text_to_video": "video_ltx2_5_t2v",
    "quickdit_ltx_3k": "video_ltx2_5_t2v",
}


def nodes_of(path):
    template = json.loads(path.read_bytes())
    if not isinstance(template, dict):  # an index
        return []
    graphs = [template, *template.get("definitions", {}).get("subgraphs", [])]
    return [node for graph in graphs for node in graph.get("nodes", [])]


@pytest.fixture(scope="module")
def official():
    by_type = defaultdict(list)
    for path in TEMPLATES.iterdir():
        for node in nodes_of(path) if path.name.endswith(".json") else []:
            by_type[node["type"]].append(node)
    return by_type


def outputs(node):
    return [(output["name"], output["type"]) for output in node.get("outputs", [])]


def widget_kinds(node):
    return ["text" if isinstance(value, str) else "number" for value in node.get("widgets_values") or []]


@pytest.mark.parametrize("name", shipped.NAMES)
def test_stock_nodes_have_the_official_signatures(name, official):
    for node, inputs in shipped.nodes(name):
        if node["type"].startswith("QuickDiT"):
            continue
        theirs = official[node["type"]]
        sockets = {(x["name"], kind) for other in theirs for x in other["inputs"] for kind in x["type"].split(",")}
        assert {(x["name"], x["type"]) for x in node["inputs"]} <= sockets, node["type"]
        assert outputs(node) in map(outputs, theirs), node["type"]
        assert widget_kinds(node) in map(widget_kinds, theirs), node["type"]
        # Only templates saved by a recent editor name their widgets.
        if named := [other["widgets_values_named"] for other in theirs if "widgets_values_named" in other]:
            orders = [[key for key in widgets if key not in EDITOR_WIDGETS] for widgets in named]
            assert shipped.widget_names(node, inputs) in orders, node["type"]


def sampling(nodes):
    """What belongs to the model, and is not a matter of taste."""
    settings = {
        "KSampler": lambda values: values[2:],
        "KSamplerSelect": lambda values: values,
        "ManualSigmas": lambda values: map(float, values[0].split(",")),
        "CLIPLoader": lambda values: values[:2],
        "VAELoader": lambda values: values,
        "LatentUpscaleModelLoader": lambda values: values,
        "UNETLoader": lambda values: values[:1],
        "QuickDiTLoader": lambda values: values[:1],
    }
    return {tuple(settings[node["type"]](node["widgets_values"])) for node in nodes if node["type"] in settings}


@pytest.mark.parametrize("name", [name for name in shipped.NAMES if name != shipped.DEMO])
def test_files_and_sampler_settings_are_the_official_ones(name):
    assert sampling(shipped.editor_format(name)["nodes"]) <= sampling(
        nodes_of(TEMPLATES / f"{COUNTERPARTS[name]}.json")
    )
