"""ComfyUI's editor in a real browser, which can reach nothing but that ComfyUI."""

import re
import sys
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from .programs import needed
from .shipped import NEWER_INPUT

WAIT_MS = 120_000
BROWSER_ARGUMENTS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu", "--disable-quic"]
# No welcome dialog, and nothing drawn over the graph.
SETTINGS = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "Comfy.Graph.CanvasInfo": False}
NEWEST = Path(sys.prefix, "newest-editor", "comfyui_frontend_package", "static")  # scripts/test.py puts it there
FIND = """kind => [app.graph, ...app.graph.subgraphs.values()].flatMap(graph => graph.nodes)
    .find(node => node.type == kind || node.title == kind)"""


@contextmanager
def open_editor(comfyui, width=1600, height=800, nodes_2=False, theme="dark"):
    chromium = needed("chromium", "chromium-browser", "google-chrome")
    comfyui.request("/settings", SETTINGS | {"Comfy.VueNodes.Enabled": nodes_2, "Comfy.ColorPalette": theme})
    expect.set_options(timeout=WAIT_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=BROWSER_ARGUMENTS) as browser,
    ):
        page = browser.new_page(viewport={"width": width, "height": height}, locale="en-US", service_workers="block")
        page.set_default_timeout(WAIT_MS)
        page.route(lambda url: not url.startswith(f"{comfyui.url}/"), lambda route: route.abort())
        editor = Editor(page, comfyui)
        editor.reload()
        yield editor


def overlaps(boxes):
    def overlap(a, b):
        return all(a[axis] < b[axis] + b[axis + 2] and b[axis] < a[axis] + a[axis + 2] for axis in (0, 1))

    return [pair for pair in combinations(boxes, 2) if overlap(*pair)]


def comparable(graph):
    """The editor numbers the nodes that the API format names, in the same order."""
    places = {name: place for place, name in enumerate(graph)}

    def plain(value):
        return (places[value[0]], value[1]) if isinstance(value, list) else value

    return [
        (node["class_type"], {name: plain(x) for name, x in node["inputs"].items() if name != NEWER_INPUT})
        for node in graph.values()
    ]


class Editor:
    """A node is named by its type or its title."""

    def __init__(self, page, comfyui):
        self.page, self.comfyui, self._opened = page, comfyui, 0

    def reload(self):
        self.page.goto(self.comfyui.url)
        self.page.wait_for_function("window.app?.extensionManager?.workflow.activeWorkflow")
        self.page.evaluate(
            "window.jobsEnded = 0; for (const end of ['success', 'error', 'interrupted'])"
            " app.api.addEventListener(`execution_${end}`, () => jobsEnded++)"
        )

    def open(self, workflow):
        """In a new tab, as from a file."""
        self._opened += 1
        script = "async ([workflow, name]) => void await app.loadGraphData(workflow, true, true, name)"
        self.page.evaluate(script, [workflow, f"workflow {self._opened}"])
        self.settle()

    def open_template(self, name, offers_downloads=False):
        """A newer editor first offers to download the missing models."""
        self.page.get_by_role("button", name="Templates").click()
        dialog = self.page.get_by_role("dialog")
        dialog.get_by_role("button", name=self.comfyui.plugin_name).click()
        dialog.get_by_test_id(f"template-workflow-{name}").click()
        if offers_downloads:
            dialog.get_by_role("button", name="Just open").click()
        expect(dialog).to_be_hidden()
        self.page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename == name", arg=name)
        self.settle()

    def settle(self):
        self.page.evaluate("async () => { for (let n = 0; n < 10; n++) await new Promise(requestAnimationFrame) }")

    @contextmanager
    def job(self):
        """Presses Run, and waits for the job's end after the block."""
        before = self.page.evaluate("jobsEnded")
        self.page.get_by_test_id("queue-button").click()
        yield
        self.page.wait_for_function("before => jobsEnded > before", arg=before)
        self.settle()

    def run(self):
        with self.job():
            pass

    def picture(self):
        """The bytes of the one on Save Image."""
        shown = "app.graph.nodes.find(node => node.type == 'SaveImage').imgs?.find(image => image.naturalWidth)?.src"
        return self.page.request.get(self.page.wait_for_function(shown).json_value()).body()

    def on_node(self, kind, script, argument=None):
        """`script` is a function of the node and the argument."""
        return self.page.evaluate(f"([kind, argument]) => ({script})(({FIND})(kind), argument)", [kind, argument])

    def value(self, kind, name):
        return self.on_node(kind, "(node, name) => node.widgets.find(widget => widget.name == name).value", name)

    def set(self, kind, **values):
        script = """(node, values) => {
            app.canvas.emitBeforeChange();
            for (const widget of node.widgets) if (widget.name in values) widget.value = values[widget.name];
            app.canvas.emitAfterChange();
        }"""
        self.on_node(kind, script, values)

    def panel(self, kind):
        mark = "(node, kind) => { node.widgets.find(x => x.name == 'quickdit_messages').element.dataset.of = kind }"
        self.on_node(kind, mark, kind)
        return self.page.locator(f'.quickdit-panel[data-of="{kind}"]')

    def messages(self, kind):
        """[(fact, warning or error; its text)]."""
        script = "lines => lines.map(line => [line.className, line.textContent])"
        lines = self.panel(kind).locator("p").evaluate_all(script)
        return [(re.sub("^quickdit-", "", name), text) for name, text in lines]

    def press(self, kind, label):
        self.panel(kind).get_by_role("button", name=label, exact=True).click()

    def show_help(self, kind):
        self.on_node(kind, "node => app.canvas.selectItems([node])")
        self.page.get_by_role("button", name="Node Info").click()

    def api_format(self):
        """What Run would send."""
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    def saved(self):
        """What Save would write."""
        return self.page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))")

    def boxes(self, collection):
        """(left, top, width, height) of the `nodes` or the `groups`, as drawn."""
        script = "key => (app.canvas.draw(true, true), app.graph[key].map(item => [...item.boundingRect]))"
        return self.page.evaluate(script, collection)
