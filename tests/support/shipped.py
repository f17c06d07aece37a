"""The workflows as they are shipped."""

import json
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "workflows"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))
DEMO = "quickdit_demo"
DEMO_PICTURE = ("orange", "triangle", "white")
# Save Video's, on a ComfyUI newer than the tests'. An older one ignores it.
NEWER_INPUT = "format.codec"


def editor_format(name):
    return json.loads((FOLDER / f"{name}.json").read_bytes())


def api_format(name):
    return json.loads((FOLDER / "api" / f"{name}.json").read_bytes())


def nodes(name):
    """(the editor's node, the API's inputs). The formats have one order, and the note comes last."""
    return list(zip(editor_format(name)["nodes"][:-1], (x["inputs"] for x in api_format(name).values()), strict=True))


def widget_names(node, inputs):
    sockets = {socket["name"] for socket in node["inputs"] if "widget" not in socket}
    return [name for name in inputs if name not in sockets]


def models(name):
    return [model for node, _ in nodes(name) for model in node["properties"].get("models", [])]
