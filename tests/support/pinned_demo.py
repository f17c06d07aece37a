"""The demo's weights as a user's model file, in a workflow with a loader, a report and pins."""

import shutil

from quickdit.demo import MODEL_PATH
from quickdit.workflows.source.demo import demo
from quickdit.workflows.source.editor_format import editor_format
from quickdit.workflows.source.graph import Link, Node, Workflow

FILE = "shapes.safetensors"


def put_model(comfyui, file=FILE):
    """Before the editor opens, which lists the files once."""
    shutil.copy(MODEL_PATH, comfyui.models / file)


def pinned_demo(file=FILE):
    """In the editor's format, with nothing pinned yet."""
    nodes = demo().nodes
    loader = Node("QuickDiTLoader", unet_name=file, precision="auto", attention="auto", sha256="")
    sampler = Node("KSampler", **nodes["sampler"].inputs | {"model": Link("loader")})
    groups = {
        "Model": {"loader": loader, "pins": Node("QuickDiTPins", pins="")},
        "Prompt": {name: nodes[name] for name in ("model", "prompt", "negative", "latent")},
        "Sample": {"sampler": sampler, **{name: nodes[name] for name in ("decode", "enlarge", "save")}},
        "Report": {"report": Node("QuickDiTReport", after=Link("sampler"), race=False)},
    }
    workflow = editor_format(Workflow("", groups, "0.30"))
    workflow["nodes"].pop()  # the note
    columns = [
        ["loader", "pins"],
        ["model", "prompt", "negative", "latent"],
        ["sampler", "decode", "enlarge"],
        ["report"],
    ]
    placed, left = dict(zip((name for group in groups.values() for name in group), workflow["nodes"], strict=True)), 0
    placed["pins"]["size"][0] = placed["loader"]["size"][0]
    for column in [*columns, ["save"]]:
        top = 0
        for node in map(placed.get, column):
            node["pos"], top = [left, top], top + node["size"][1] + 70
        left += max(placed[name]["size"][0] for name in column) + 30
    return workflow | {"groups": [], "extra": {"ds": {"scale": 0.8, "offset": [100, 190]}}}
