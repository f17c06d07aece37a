import io
import itertools

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from quickdit.tests.support import shipped
from quickdit.tests.support.editor import WAIT_MS, open_editor
from quickdit.tests.support.judge import describe

pytestmark = pytest.mark.slow


@pytest.fixture
def editor(editor_server):
    with open_editor(editor_server) as opened:
        yield opened


def overlap(a, b):
    return all(a[axis] < b[axis] + b[axis + 2] and b[axis] < a[axis] + a[axis + 2] for axis in (0, 1))


def inside(a, b):
    return all(b[axis] <= a[axis] and a[axis] + a[axis + 2] <= b[axis] + b[axis + 2] for axis in (0, 1))


def comparable(graph):
    """The editor numbers the nodes that the API format names, in the same order."""
    places = {name: place for place, name in enumerate(graph)}

    def plain(value):
        return (places[value[0]], value[1]) if isinstance(value, list) else value

    return [
        (node["class_type"], {name: plain(x) for name, x in node["inputs"].items() if name != shipped.NEWER_INPUT})
        for node in graph.values()
    ]


def test_the_demo_opens_from_the_template_list_and_shows_its_picture(editor):
    editor.open_template(shipped.DEMO)
    assert describe(np.array(Image.open(io.BytesIO(editor.run()))) / 255) == shipped.DEMO_PICTURE


@pytest.mark.parametrize("name", shipped.NAMES)
def test_the_editor_draws_it_tidily_and_would_send_the_api_file(name, editor):
    editor.open_template(name)
    assert comparable(editor.api_format()) == comparable(shipped.api_format(name))

    (*nodes, note), groups = editor.boxes("nodes"), editor.boxes("groups")
    for boxes in (nodes, [*groups, note]):
        assert [pair for pair in itertools.combinations(boxes, 2) if overlap(*pair)] == []
    assert [node for node in nodes if not any(inside(node, group) for group in groups)] == []
    for _, origin, _, target, *_ in shipped.editor_format(name)["links"]:
        left, _, width, _ = nodes[origin - 1]
        assert left + width < nodes[target - 1][0]


def test_the_editor_shows_a_nodes_help_page(editor):
    editor.open_template(shipped.DEMO)
    editor.show_help("QuickDiTDemo")
    expect(editor.page.get_by_role("columnheader", name="what to choose")).to_be_visible(timeout=WAIT_MS)
