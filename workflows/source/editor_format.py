"""Lays a workflow out, left to right, and gives it in the editor's format."""

from collections.abc import Iterator
from typing import Any

from ...engine.hub.catalog import Download
from .graph import PINS, Link, Node, Workflow, file_name
from .note import folder_of, link_to, note_of

# In the editor's pixels. A node's title bar is above its position.
TITLE, SOCKET_ROW, WIDGET_ROW, NOTE_ROW, GAP, GROUP_TITLE = 30, 20, 26, 20, 20, 30
WIDTH, NOTE_WIDTH = 270, 930
WIDTHS = {"QuickDiTLoader": 460, "CLIPLoader": 460, "VAELoader": 460, "LatentUpscaleModelLoader": 460}
WIDTHS |= {"QuickDiTPins": 760, "QuickDiTDemo": 320, "QuickDiTReport": 460}
WIDTHS |= {"TextEncodeQwenImage21": 400, "SaveVideo": 480, "VAEDecode": 160, "LTXVLatentUpsampler": 290}
# Room for a prompt, a picture, or the messages of our nodes.
EXTRA_HEIGHTS = {"CLIPTextEncode": 50, "TextEncodeQwenImage21": 240, "LoadImage": 220, "SaveImage": 260}
EXTRA_HEIGHTS |= {
    "SaveVideo": 300,
    "QuickDiTLoader": 140,
    "QuickDiTDemo": 130,
    "QuickDiTPins": 250,
    "QuickDiTReport": 380,
}
ZOOM, VIEW_MARGIN = 0.85, (100, 130)  # the margin is what the editor's own bars cover
# The editor adds these widgets after the input that is named; the server never sees them.
EDITOR_WIDGETS = {("KSampler", "seed"): "randomize", ("RandomNoise", "noise_seed"): "randomize"}
EDITOR_WIDGETS |= {("PrimitiveInt", "value"): "fixed", ("LoadImage", "image"): "image"}


def _feeds_a_widget(workflow: Workflow, link: Link) -> bool:
    return workflow.nodes[link.node].kind.startswith("Primitive")


def _widget_values(workflow: Workflow, node: Node) -> Iterator[Any]:
    for name, value in node.inputs.items():
        if not isinstance(value, Link):
            yield value
        elif _feeds_a_widget(workflow, value):
            yield workflow.nodes[value.node].inputs["value"]
        if (node.kind, name) in EDITOR_WIDGETS:
            yield EDITOR_WIDGETS[node.kind, name]


def _size(workflow: Workflow, node: Node) -> list[int]:
    sockets = sum(not _feeds_a_widget(workflow, link) for link in node.links.values())
    height = SOCKET_ROW * max(sockets, len(node.outputs)) + WIDGET_ROW * len(list(_widget_values(workflow, node)))
    return [WIDTHS.get(node.kind, WIDTH), height + 14 + EXTRA_HEIGHTS.get(node.kind, 0)]


def _columns(group: dict[str, Node]) -> list[list[str]]:
    """Each node goes in the first column that is right of all that feed it."""
    depths: dict[str, int] = {}
    for name, node in group.items():
        depths[name] = max((depths.get(link.node, -1) + 1 for link in node.links.values()), default=0)
    return [[name for name in group if depths[name] == depth] for depth in range(max(depths.values()) + 1)]


def _lay_out(workflow: Workflow) -> tuple[dict[str, list[int]], list[dict[str, Any]]]:
    """-> each node's position, and the groups around them."""
    sizes = {name: _size(workflow, node) for name, node in workflow.nodes.items()}
    positions, groups, left = {}, [], 0
    for number, (title, group) in enumerate(workflow.groups.items(), 1):
        x, bottom = left + GAP, 0
        for column in _columns(group):
            y = GROUP_TITLE + GAP
            for name in column:
                positions[name] = [x, y + TITLE]
                y += TITLE + sizes[name][1] + GAP
            x, bottom = x + max(sizes[name][0] for name in column) + GAP, max(bottom, y)
        groups.append({"id": number, "title": title, "bounding": [left, 0, x - left, bottom], "color": "#3f789e"})
        left = x + GAP
    if PINS in sizes:
        positions[PINS] = [NOTE_WIDTH + GAP, -sizes[PINS][1] - GAP]
    return positions, groups


def _model_entry(download: Download) -> dict[str, str]:
    place = {"name": file_name(download), "url": link_to(download), "directory": folder_of(download)}
    return place | {"hash": download.sha256, "hash_type": "SHA256"}


def _properties(workflow: Workflow, node: Node) -> dict[str, Any]:
    """With `ver`, an older editor asks for a newer ComfyUI, and not for an unknown pack."""
    origin = {} if node.kind.startswith("QuickDiT") else {"cnr_id": "comfy-core", "ver": workflow.comfyui}
    return origin | ({"models": list(map(_model_entry, node.downloads))} if node.downloads else {})


def _note(workflow: Workflow) -> dict[str, Any]:
    text = note_of(workflow)
    height = NOTE_ROW * (text.count("\n") + len(workflow.note) // 130 + 3)
    placing = {"pos": [0, -height - GAP], "size": [NOTE_WIDTH, height]}
    return {"type": "MarkdownNote", "title": "About", **placing, "properties": {}, "widgets_values": [text]}


def editor_format(workflow: Workflow) -> dict[str, Any]:
    (positions, groups), note = _lay_out(workflow), _note(workflow)
    ids = {name: number for number, name in enumerate(workflow.nodes, 1)}
    entries: dict[str, dict[str, Any]] = {}
    links: list[list[Any]] = []
    for name, node in workflow.nodes.items():
        inputs = []
        sockets_first = sorted(node.links.items(), key=lambda item: _feeds_a_widget(workflow, item[1]))
        for slot, (socket, link) in enumerate(sockets_first):
            number, origin = len(links) + 1, entries[link.node]["outputs"][link.slot]
            origin["links"].append(number)
            links.append([number, ids[link.node], link.slot, ids[name], slot, origin["type"]])
            widget = {"widget": {"name": socket}} if _feeds_a_widget(workflow, link) else {}
            inputs.append({"name": socket, "type": origin["type"], **widget, "link": number})
        entries[name] = {
            "type": node.kind,
            **({"title": node.title} if node.title else {}),
            "pos": positions[name],
            "size": _size(workflow, node),
            "inputs": inputs,
            "outputs": [{"name": output, "type": kind, "links": []} for output, kind in node.outputs],
            "properties": _properties(workflow, node),
            "widgets_values": list(_widget_values(workflow, node)),
        }
    nodes = [
        {"id": order + 1, **entry, "flags": {}, "order": order, "mode": 0}
        for order, entry in enumerate([*entries.values(), note])
    ]
    counts = {"last_node_id": len(nodes), "last_link_id": len(links)}
    top = min(node["pos"][1] for node in nodes) - TITLE
    view = {"ds": {"scale": ZOOM, "offset": [VIEW_MARGIN[0], VIEW_MARGIN[1] - top]}, "quickdit_template": True}
    return {"version": 0.4, **counts, "nodes": nodes, "links": links, "groups": groups, "extra": view}
