"""Runs the demo in the real editor, and keeps a screenshot for the README and the picture as the demo's thumbnail."""

import io
import tempfile
from pathlib import Path

from PIL import Image

from ...tests.support.comfyui import ComfyUI
from ...tests.support.editor import open_editor
from .files import FOLDER

FILL_THE_WINDOW = "Object.assign(app.canvas.ds, {scale: 0.84, offset: [95, 280]}), app.canvas.draw(true, true)"

with (
    tempfile.TemporaryDirectory() as base,
    ComfyUI(Path(base), editor=True) as comfyui,
    open_editor(comfyui, 1600, 720) as editor,
):
    editor.open_template("quickdit_demo")
    Image.open(io.BytesIO(editor.run())).convert("RGB").save(FOLDER / "quickdit_demo.jpg", quality=90)
    editor.page.evaluate(FILL_THE_WINDOW)
    editor.page.get_by_text("Job completed").wait_for()
    screenshot = Image.open(io.BytesIO(editor.page.screenshot())).convert("RGB")
    screenshot.quantize(method=Image.Quantize.FASTOCTREE).save(FOLDER.parent / "docs" / "editor.png", optimize=True)
