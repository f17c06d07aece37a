"""Picture files: references as people have them, and results with a record of how they were made."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

RECORD_KEY = "quickdit"  # of a PNG's text chunk
# Pillow refuses an alpha channel in these, or drops it and shows the colours beneath.
OPAQUE_FORMATS = ("JPEG", "MPO", "BMP", "DIB", "PPM", "PCX", "EPS")

Record = dict[str, Any]


def _is_16_bit(picture: Image.Image) -> bool:
    return picture.mode.startswith("I;16") or (picture.mode == "I" and picture.format in ("PNG", "PPM"))


@contextmanager
def _opened(source: Path | io.BytesIO, path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(source) as picture:
            if picture.mode in ("I", "F") and not _is_16_bit(picture):
                raise ValueError("it holds 32-bit grey values, and does not say which is white. Save it as a PNG")
            yield picture
    except Image.UnidentifiedImageError:
        raise ValueError(f"cannot identify image file {path}. Save it as a PNG or a JPEG") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def check_picture(path: Path) -> None:
    """By its header alone."""
    if not path.is_fifo():  # a pipe can be read only once
        with _opened(path, path):
            pass


def _in_8_bits(grey: Image.Image) -> Image.Image:
    """From 16 bits. Pillow's own conversion makes every value above 255 white."""
    values = np.array(grey)
    alpha = np.where(values == grey.info.get("transparency", -1), 0, 255)
    return Image.fromarray(np.dstack([values >> 8, alpha]).astype(np.uint8))


def decode(content: bytes, path: Path) -> Image.Image:
    """Upright, and as RGBA. The path is for messages."""
    with _opened(io.BytesIO(content), path) as picture:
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
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"you may not write into the folder {path.parent}. Give -o another place")
    try:  # now, and not when the picture has been drawn
        encode(Image.new("RGBA", (32, 32)), format_of(path), {})
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot write {path} ({error}). Give another format, such as out.png") from None


def on_white(picture: Image.Image) -> Image.Image:
    """From RGBA to RGB."""
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def encode(picture: Image.Image, kind: str | None, record: Record) -> bytes:
    """Only a PNG keeps the record."""
    if kind in OPAQUE_FORMATS:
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
