"""Runs the demo in the real editor, for its thumbnail and for the README's screenshot."""

import io
import tempfile
from pathlib import Path

from PIL import Image

from ...tests.support.comfyui import ComfyUI
from ...tests.support.editor import open_editor
from ...tests.support.pinned_demo import pinned_demo, put_model
from .files import FOLDER

with tempfile.TemporaryDirectory() as base, ComfyUI(Path(base), editor=True) as comfyui:
    put_model(comfyui)
    with open_editor(comfyui, 1680, 830) as editor:
        editor.open_template("quickdit_demo")
        editor.run()
        Image.open(io.BytesIO(editor.picture())).convert("RGB").save(FOLDER / "quickdit_demo.jpg", quality=90)

        editor.open(pinned_demo())
        editor.run()
        editor.press("QuickDiTLoader", "Pin")
        editor.press("QuickDiTPins", "Pin")
        editor.run()
        editor.picture()
        editor.page.evaluate("app.canvas.deselectAll(), app.canvas.draw(true, true)")
        editor.page.get_by_text("Job completed").wait_for()
        editor.page.get_by_text("Job completed").wait_for(state="hidden")
        screenshot = Image.open(io.BytesIO(editor.page.screenshot())).convert("RGB")
        screenshot.quantize(method=Image.Quantize.FASTOCTREE).save(FOLDER.parent / "docs" / "editor.png", optimize=True)
