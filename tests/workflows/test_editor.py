import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from quickdit.tests.support import shipped
from quickdit.tests.support.editor import comparable, open_editor, overlaps
from quickdit.tests.support.judge import describe

pytestmark = pytest.mark.slow


@pytest.fixture
def editor(editor_server):
    with open_editor(editor_server) as opened:
        yield opened


def inside(a, b):
    return all(b[axis] <= a[axis] and a[axis] + a[axis + 2] <= b[axis] + b[axis + 2] for axis in (0, 1))


def test_the_demo_opens_from_the_template_list_and_shows_its_picture(editor):
    editor.open_template(shipped.DEMO)
    editor.run()
    assert describe(np.array(Image.open(io.BytesIO(editor.picture()))) / 255) == shipped.DEMO_PICTURE


@pytest.mark.parametrize("name", shipped.NAMES)
def test_the_editor_draws_it_tidily_and_would_send_the_api_file(name, editor):
    editor.open_template(name)
    assert comparable(editor.api_format()) == comparable(shipped.api_format(name))

    (*nodes, note), groups = editor.boxes("nodes"), editor.boxes("groups")
    outside = [node for node in nodes if not any(inside(node, group) for group in groups)]
    assert outside == nodes[-1:] * bool(shipped.models(name))  # the pins
    assert overlaps(nodes) == overlaps([*groups, *outside, note]) == []
    for _, origin, _, target, *_ in shipped.editor_format(name)["links"]:
        left, _, width, _ = nodes[origin - 1]
        assert left + width < nodes[target - 1][0]

    assert editor.page.evaluate("app.canvas.ds.scale") >= 0.8
    text = editor.page.locator(".comfy-markdown .tiptap", has_text="or newer")
    expect(text).to_be_in_viewport(ratio=0.99)
    assert text.evaluate("note => note.scrollHeight <= note.parentElement.clientHeight + 1")


def test_the_editor_shows_a_nodes_help_page(editor):
    editor.open_template(shipped.DEMO)
    editor.show_help("QuickDiTDemo")
    expect(editor.page.get_by_role("columnheader", name="what to choose")).to_be_visible()
