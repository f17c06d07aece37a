"""Picture files: references as people have them, and results with a record of how they were made."""

import io
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

RECORD_KEY = "quickdit"  # of a PNG's text chunk

Record = dict[str, Any]


def _is_16_bit(picture: Image.Image) -> bool:
    return picture.mode.startswith("I;16") or (picture.mode == "I" and picture.format in ("PNG", "PPM"))


def check_picture(path: Path) -> None:
    """By its header alone."""
    with Image.open(path) as picture:
        if picture.mode in ("I", "F") and not _is_16_bit(picture):
            raise ValueError(f"{path} holds 32-bit grey values, and does not say which is white. Save it as a PNG")


def _in_8_bits(grey: Image.Image) -> Image.Image:
    """From 16 bits. Pillow's own conversion makes every value above 255 white."""
    values = np.array(grey)
    alpha = np.where(values == grey.info.get("transparency", -1), 0, 255)
    return Image.fromarray(np.dstack([values >> 8, alpha]).astype(np.uint8))


def decode(content: bytes) -> Image.Image:
    """Upright, and as RGBA."""
    with Image.open(io.BytesIO(content)) as picture:
        upright = ImageOps.exif_transpose(picture)
    return (_in_8_bits(upright) if _is_16_bit(picture) else upright).convert("RGBA")


def format_of(path: Path) -> str | None:
    """None if Pillow cannot write a file of that name."""
    kind = Image.registered_extensions().get(path.suffix.lower())
    return kind if kind in Image.SAVE else None


def check_output(path: Path) -> None:
    if not format_of(path) or path.is_dir():
        raise ValueError(f"{path} must name a picture file, such as out.png")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist")


def on_white(picture: Image.Image) -> Image.Image:
    """From RGBA to RGB."""
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def encode(picture: Image.Image, kind: str | None, record: Record) -> bytes:
    """Only a PNG keeps the record."""
    if kind == "JPEG":
        picture = on_white(picture)
    text, content = PngInfo(), io.BytesIO()
    text.add_text(RECORD_KEY, json.dumps(record))
    picture.save(content, kind, pnginfo=text)
    return content.getvalue()


def record_of(path: Path) -> Record | None:
    """None if the file is missing or damaged, and empty if another program made it."""
    try:
        with Image.open(path) as picture:
            record = json.loads(picture.info.get(RECORD_KEY, "{}"))
            picture.verify()
    except (OSError, SyntaxError, ValueError):  # Pillow reports a wrong checksum as the second
        return None
    return record if isinstance(record, dict) else None


def write_whole(content: bytes, path: Path) -> None:
    """A failure leaves the old file as it was. A kill may leave a `.part` file too, which the next try replaces."""
    partial = path.with_name(f"{path.name}.part")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
