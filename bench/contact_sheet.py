"""Labelled pictures in rows and columns, as one picture."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

LEAST_WIDTH = 320  # of a column, in pixels. A smaller picture is not enlarged
LETTERS_A_COLUMN, LETTERS_A_ROW_LABEL = 40, 22
LETTER_WIDTH, LINE_HEIGHT = 0.56, 1.3  # in units of the font's size
CAPTION_LINES = 2


class Cell(NamedTuple):
    picture: Image.Image | None
    caption: str  # under the picture, or in its place


def _wrapped(text: str, letters: int) -> list[str]:
    return [line for paragraph in text.split("\n") for line in textwrap.wrap(paragraph, letters)]


def contact_sheet(
    heading: str, columns: Sequence[str], rows: dict[str, Sequence[Cell]], footnotes: str, size: tuple[int, int]
) -> Image.Image:
    """`rows` are by their labels. Each picture has that size, and keeps every pixel."""
    width, height = max(size[0], LEAST_WIDTH), size[1]
    letter = width / LETTERS_A_COLUMN
    font, line = ImageFont.load_default(letter / LETTER_WIDTH), round(letter / LETTER_WIDTH * LINE_HEIGHT)
    gap = line // 2
    left, letters = round(LETTERS_A_ROW_LABEL * letter) + 2 * gap, LETTERS_A_ROW_LABEL + LETTERS_A_COLUMN * len(columns)
    above, below = _wrapped(heading, letters), _wrapped(footnotes, letters)
    labels = [_wrapped(label, LETTERS_A_ROW_LABEL) for label in rows]
    top, pitch = (len(above) + 2) * line + gap, max(height + CAPTION_LINES * line, line * max(map(len, labels))) + gap
    bottom = top + pitch * len(rows)
    sheet = Image.new("RGB", (left + (width + gap) * len(columns), bottom + len(below) * line + gap), "gainsboro")

    def write(x: int, y: int, lines: Sequence[str]) -> None:
        for index, text in enumerate(lines):
            ImageDraw.Draw(sheet).text((x, y + index * line), text, "black", font)

    write(gap, gap, above)
    write(gap, bottom, below)
    lefts = range(left, sheet.width, width + gap)
    for x, column in zip(lefts, columns, strict=True):
        write(x, top - line, [column])
    for y, label, cells in zip(range(top, bottom, pitch), labels, rows.values(), strict=True):
        write(gap, y, label)
        for x, (picture, caption) in zip(lefts, cells, strict=True):
            if picture:
                sheet.paste(picture, (x, y))
            write(x, y + height if picture else y, _wrapped(caption, LETTERS_A_COLUMN)[: (pitch - gap) // line])
    return sheet
