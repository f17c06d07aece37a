"""ComfyUI's editor in a real browser, which can reach nothing but that ComfyUI."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from .programs import needed

WAIT_MS = 120_000
BROWSER_ARGUMENTS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu", "--disable-quic"]
# No welcome dialog, and nothing drawn over the graph.
SETTINGS = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "Comfy.Graph.CanvasInfo": False}


@contextmanager
def open_editor(comfyui, width=1600, height=800):
    chromium = needed("chromium", "chromium-browser", "google-chrome")
    comfyui.request("/settings", SETTINGS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=BROWSER_ARGUMENTS) as browser,
    ):
        page = browser.new_page(viewport={"width": width, "height": height}, locale="en-US", service_workers="block")
        page.set_default_timeout(WAIT_MS)
        page.route(lambda url: not url.startswith(f"{comfyui.url}/"), lambda route: route.abort())
        page.goto(comfyui.url)
        page.wait_for_function("window.app?.extensionManager?.workflow.activeWorkflow")
        yield Editor(page, comfyui.plugin_name)


class Editor:
    def __init__(self, page, plugin_name):
        self.page, self._plugin_name = page, plugin_name

    def open_template(self, name):
        self.page.get_by_role("button", name="Templates").click()
        dialog = self.page.get_by_role("dialog")
        dialog.get_by_role("button", name=self._plugin_name).click()
        dialog.get_by_test_id(f"template-workflow-{name}").click()
        expect(dialog).to_be_hidden(timeout=WAIT_MS)
        self.page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename == name", arg=name)

    def run(self):
        """Presses Run, and gives the bytes of the picture that then appears on Save Image."""
        self.page.get_by_test_id("queue-button").click()
        shown = "app.graph.nodes.find(node => node.type == 'SaveImage').imgs?.find(image => image.naturalWidth)?.src"
        return self.page.request.get(self.page.wait_for_function(shown).json_value()).body()

    def show_help(self, kind):
        script = "kind => app.canvas.selectItems(app.graph.nodes.filter(node => node.type == kind))"
        self.page.evaluate(script, kind)
        self.page.get_by_role("button", name="Node Info").click()

    def api_format(self):
        """What Run would send."""
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    def boxes(self, collection):
        """(left, top, width, height) of the `nodes` or the `groups`, as drawn."""
        script = "key => (app.canvas.draw(true, true), app.graph[key].map(item => [...item.boundingRect]))"
        return self.page.evaluate(script, collection)
