"""Every workflow's JSON, by its path. Run as a module, it writes them."""

import json
from pathlib import Path

from . import ltx, qwen
from .demo import demo
from .editor_format import editor_format

FOLDER = Path(__file__).resolve().parents[1]
# The template list shows a file's name, among those of other plugins.
WORKFLOWS = {
    "quickdit_demo": demo,
    "quickdit_text_to_image": qwen.text_to_image,
    "quickdit_turbo": qwen.turbo,
    "quickdit_edit": qwen.edit,
    "quickdit_transparent": qwen.transparent,
    "quickdit_remove_background": qwen.remove_background,
    "quickdit_low_vram": qwen.low_vram,
    "quickdit_fastest": qwen.fastest,
    "quickdit_ltx_text_to_video": ltx.text_to_video,
    "quickdit_ltx_3k": ltx.clip_3k,
}


def contents() -> dict[Path, str]:
    files = {FOLDER / f"{name}.json": editor_format(make()) for name, make in WORKFLOWS.items()}
    files |= {FOLDER / "api" / f"{name}.json": make().api_format() for name, make in WORKFLOWS.items()}
    return {path: json.dumps(data, indent=1) + "\n" for path, data in files.items()}


if __name__ == "__main__":
    for path, text in contents().items():
        path.write_text(text, encoding="utf-8", newline="\n")
