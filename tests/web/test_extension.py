"""What a user sees on our nodes, in Chromium."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from quickdit.demo import MODEL_PATH
from quickdit.tests.support.editor import comparable, overlaps
from quickdit.tests.support.fake_hub import REPO, REVISION, sha256
from quickdit.tests.support.judge import describe
from quickdit.tests.support.pinned_demo import FILE, pinned_demo, put_model

pytestmark = pytest.mark.slow
EDITORS = ["comfyuis-classic", "newest-nodes2", "comfyuis-nodes2", "newest-classic"]
in_every_editor = pytest.mark.parametrize("editor", EDITORS, indirect=True)
in_two_editors = pytest.mark.parametrize("editor", EDITORS[:2], indirect=True)

LOADER, PINS, REPORT, DEMO = "QuickDiTLoader", "QuickDiTPins", "QuickDiTReport", "QuickDiTDemo"
HASH = sha256(MODEL_PATH.read_bytes())
IDENTITY = f"{FILE} is not in QuickDiT's catalog. SHA-256"


def is_whole(panel):
    script = "list => list.scrollHeight <= list.clientHeight + 1 && list.scrollWidth <= list.clientWidth + 1"
    return panel.is_visible() and panel.locator(".quickdit-messages").evaluate(script)


def lightness(locator):
    """Of its background, and of the pixel that differs the most from that, from 0 to 1."""
    pixels = np.array(Image.open(io.BytesIO(locator.screenshot())).convert("L"))[2:-2, 6:-2].ravel() / 255
    background = np.median(pixels)
    return background, pixels[abs(pixels - background).argmax()]


def close_the_error(editor):
    editor.page.keyboard.press("Escape")
    editor.settle()


def outputs_of_the_last_job(editor):
    while editor.comfyui.request("/queue")["queue_running"]:  # the history is written after the editor hears of the end
        editor.settle()
    (job,) = editor.comfyui.request("/history?max_items=1").values()
    return job["outputs"].values()


def change(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)
    return sha256(content)


@in_every_editor
def test_pin_stores_the_hash_a_refusal_replaces_as_pinned_and_unpin_accepts_the_file(editor):
    editor.open(pinned_demo())
    expect(editor.panel(LOADER).get_by_role("button", name="Pin", exact=True)).to_be_disabled()
    boxes, saved = editor.boxes("nodes"), editor.saved()
    editor.run()
    assert editor.messages(LOADER) == [("fact", f"{IDENTITY} to pin: {HASH}")]
    assert is_whole(editor.panel(LOADER)) and is_whole(editor.panel(PINS))
    assert HASH not in json.dumps([editor.saved(), editor.api_format()])
    assert editor.boxes("nodes") == boxes and not overlaps(boxes)
    values = {node["type"]: node["widgets_values"] for node in saved["nodes"] if "widgets_values" in node}
    assert (values[LOADER], values[PINS]) == ([FILE, "auto", "auto", ""], [""])

    editor.press(LOADER, "Pin")
    editor.run()
    assert editor.messages(LOADER) == [("fact", f"{IDENTITY}, as pinned: {HASH}")]
    other = change(editor.comfyui.models / FILE)
    editor.run()
    ((kind, text),) = editor.messages(LOADER)
    assert kind == "error" and f"its SHA-256 is {other}, not {HASH}" in text and "press Unpin" in text

    close_the_error(editor)
    editor.press(LOADER, "Unpin")
    assert editor.messages(LOADER)[0] == ("edited", "You have changed the pin since the last run, which said:")
    editor.run()
    editor.press(PINS, "Pin")
    assert (editor.value(LOADER, "sha256"), editor.value(PINS, "pins")) == ("", f"{other}  diffusion_models/{FILE}\n")

    editor.set(LOADER, unet_name="another.safetensors")
    for kind in (LOADER, PINS):
        expect(editor.panel(kind).locator("p")).to_have_count(0)
        expect(editor.panel(kind).get_by_role("button", name="Pin", exact=True)).to_be_disabled()


@in_every_editor
def test_a_samplers_warning_stands_out_in_both_themes_and_goes_when_it_no_longer_holds(editor):
    editor.open(pinned_demo())
    editor.set("KSampler", steps=1)
    editor.set("Prompt", text="a red circle on blue")
    editor.set("EmptyLatentImage", width=32)
    editor.on_node(DEMO, "node => void node.connect(0, node.graph.nodes.find(x => x.type == 'KSampler'), 0)")
    editor.run()
    (_, of_prompt), (_, of_sampler) = sorted(editor.messages(DEMO), reverse=True)
    assert of_prompt.startswith("Prompt: The demo model ignores what it cannot draw: blue background")
    assert of_sampler == "KSampler: The demo model was trained at 64 x 64 only, and this is 32 x 64."
    expect(editor.page.get_by_role("alert").filter(has_text="this is 32 x 64").first).to_be_visible()

    editor.set("Prompt", text="a red circle")
    editor.run()
    assert editor.messages(DEMO) == [("warning", of_sampler)]
    for theme in ("dark", "light"):
        editor.page.evaluate("theme => app.extensionManager.setting.set('Comfy.ColorPalette', theme)", theme)
        editor.settle()
        warning, fact = (lightness(editor.panel(kind).locator("p").first) for kind in (DEMO, PINS))
        assert all(abs(paper - ink) > 0.4 and (paper > 0.5) == (theme == "light") for paper, ink in (warning, fact))
        assert abs(warning[0] - fact[0]) > 0.02

    editor.set("EmptyLatentImage", width=64)
    editor.run()
    assert editor.messages(DEMO) == []


@in_two_editors
def test_the_hash_is_back_on_a_cached_run_and_each_tab_has_its_own(editor):
    editor.open(pinned_demo())
    editor.run()
    editor.open(pinned_demo())
    assert editor.messages(LOADER) == []
    editor.page.locator(".workflow-tab", has_text="workflow 1").click()
    editor.page.wait_for_function("app.extensionManager.workflow.activeWorkflow.filename == 'workflow 1'")
    expect(editor.panel(LOADER)).to_contain_text(HASH)

    editor.page.evaluate("sessionStorage.clear(), localStorage.clear(), window.name = ''")
    editor.reload()
    editor.open(pinned_demo())
    assert editor.messages(LOADER) == []
    logged = len(editor.comfyui.log())
    editor.run()
    assert "QuickDiT opened" not in editor.comfyui.log()[logged:]
    editor.press(LOADER, "Pin")
    assert editor.value(LOADER, "sha256") == HASH


@in_two_editors
def test_a_download_is_announced_while_it_runs_and_cancel_says_that_it_resumes(editor, hub):
    hub.reset()
    hub.files, hub.silent = {"shapes.safetensors": MODEL_PATH.read_bytes()}, ["GET"]
    workflow, kind = pinned_demo(), "QuickDiTHubLoader"
    values = ["custom", REPO, "shapes.safetensors", REVISION, HASH, "auto", "auto"]
    workflow["nodes"][0] |= {"type": kind, "widgets_values": values}
    editor.open(workflow)
    with editor.job():
        expect(editor.panel(kind)).to_contain_text("Downloading shapes.safetensors")
        assert hub.stalled.wait(120)
        editor.page.evaluate("app.extensionManager.command.execute('Comfy.Interrupt')")
    assert editor.messages(kind)[0] == (
        "fact",
        "The download was cancelled. Run it again, and it resumes where it stopped.",
    )
    assert "Downloading" not in str(editor.messages(kind))

    hub.silent = []
    editor.run()
    assert editor.messages(kind) == [("fact", f"{IDENTITY}, as pinned: {HASH}")]
    expect(editor.panel(kind).get_by_role("button", name="Unpin")).to_be_disabled()


@in_two_editors
def test_a_files_name_stays_text(editor):
    name = '<img src=x onerror="window.ran=1"><b>.safetensors'
    put_model(editor.comfyui, name)
    editor.open(pinned_demo(name))
    editor.run()
    editor.press(REPORT, "Show all")
    for place in (*map(editor.panel, (LOADER, PINS, REPORT)), editor.page.locator(".quickdit-dialog")):
        expect(place).to_contain_text(name)
        expect(place.locator("img, b")).to_have_count(0)
    assert editor.page.evaluate("window.ran") is None


@in_two_editors
def test_the_report_starts_with_the_last_job_and_copy_takes_all_of_it(editor):
    editor.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    editor.open(pinned_demo())
    editor.run()
    expect(editor.panel(REPORT).locator("p").first).to_contain_text(f"Last job {IDENTITY}")
    editor.press(REPORT, "Copy")
    texts = [output["text"][0] for output in outputs_of_the_last_job(editor) if "text" in output]
    assert editor.page.evaluate("navigator.clipboard.readText()") == next(x for x in texts if x.startswith("Last job"))


@in_two_editors
def test_a_file_in_a_subgraph_is_pinned_and_a_run_of_one_output_is_checked(editor):
    editor.open(pinned_demo())
    editor.on_node(LOADER, "node => void app.graph.convertToSubgraph(new Set([node]))")
    editor.run()
    editor.press(PINS, "Pin")
    assert editor.value(PINS, "pins") == f"{HASH}  diffusion_models/{FILE}\n"
    editor.on_node(LOADER, "node => void app.canvas.openSubgraph(node.graph, app.graph.nodes.find(x => x.subgraph))")
    expect(editor.panel(LOADER)).to_contain_text(HASH)
    editor.page.evaluate("app.canvas.setGraph(app.graph)")

    other = change(editor.comfyui.models / FILE)
    editor.on_node("SaveImage", "node => app.canvas.selectItems([node])")
    editor.page.evaluate("app.extensionManager.command.execute('Comfy.QueueSelectedOutputNodes')")
    expect(editor.panel(PINS).locator(".quickdit-error")).to_contain_text(f"Its SHA-256 is {other}")


@in_every_editor
def test_the_first_releases_workflows_open_and_run_unchanged(editor):
    with tarfile.open(Path(__file__).parents[1] / "released" / "stored" / "v1.tar.xz") as archive:
        names = [member.name for member in archive if member.name.endswith(".json")]
        stored = {name[name.find("workflows/") :]: json.load(archive.extractfile(name)) for name in names}
    for name in ("quickdit_text_to_image", "quickdit_demo"):
        editor.open(stored[f"workflows/{name}.json"])
        ours, theirs = (
            [x for x in comparable(graph) if "Quick" in x[0]]
            for graph in (editor.api_format(), stored[f"workflows/api/{name}.json"])
        )
        assert ours == theirs
        boxes = editor.boxes("nodes")
        kinds = editor.page.evaluate("app.graph.nodes.map(node => node.type)")
        (our_box,) = (box for box, kind in zip(boxes, kinds, strict=True) if kind.startswith("QuickDiT"))
        assert [pair for pair in overlaps(boxes) if our_box in pair] == []
    editor.run()
    (output,) = outputs_of_the_last_job(editor)
    picture = Image.open(editor.comfyui.base / "output" / "QuickDiT" / output["images"][0]["filename"])
    assert describe(np.array(picture) / 255) == ("orange", "triangle", "white")


@pytest.mark.parametrize("editor", ["newest-nodes2"], indirect=True)
def test_a_template_opens_at_a_readable_zoom_in_the_newest_editor(editor):
    editor.open_template("quickdit_ltx_text_to_video", offers_downloads=True)
    assert editor.page.evaluate("app.canvas.ds.scale") >= 0.8
    expect(editor.page.get_by_text("ComfyUI 0.32").first).to_be_in_viewport()
