"""Draws the README's chart from the saved results. It needs nothing but Python: `python bench/chart.py`."""

import json
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

RESULTS = Path(__file__).with_name("results.json")
CHART = Path(__file__).parents[1] / "docs" / "speed.svg"
WIDTH, BARS_LEFT, STOCKS_BAR, BAR_HEIGHT, ROW_HEIGHT, TOP = 710, 220, 400, 16, 46, 66
INK, STOCK, OURS = "#1f2328", "#afb8c1", "#0969da"


class Race(NamedTuple):
    label: str
    stock_ms: float
    our_ms: float


def _ms(rows: list[dict[str, Any]], column: str, **wanted: str) -> float:
    (row,) = (row for row in rows if wanted.items() <= row.items())
    return row[column]


def races(results: dict[str, Any]) -> Iterator[Race]:
    """Each pair of times comes from one table, and so from one run."""
    pair = ("ComfyUI INT8", "QuickDiT int8")
    for size in dict.fromkeys(row["workload"] for row in results["speed"]):
        yield Race(f"int8, {size}", *(_ms(results["speed"], "step_ms", workload=size, contender=c) for c in pair))
    for size in dict.fromkeys(row["workload"] for row in results["RTX race"]):
        ms = {row["engine"]: row["step_ms"] for row in results["RTX race"] if row["workload"] == size}
        yield Race(f"RTX race, {size}", min(x for engine, x in ms.items() if "ComfyUI" in engine), ms["QuickDiT"])
    for precision in ("mxfp8", "int4"):
        times = (_ms(results["precisions"], "step_ms", contender=c) for c in ("ComfyUI INT8", precision))
        yield Race(f"{precision}, 1024²", *times)
    times = (_ms(results["LTX block"], "block_ms", weights="plain", contender=c) for c in pair)
    yield Race("int8, one LTX-2.5 block", *times)


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(text)}</text>'


def _bar(x: float, y: float, width: float, colour: str, caption: str) -> str:
    bar = f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{BAR_HEIGHT}" fill="{colour}"/>'
    return bar + _text(x + width + 6, y + 12, caption)


def draw(results: dict[str, Any]) -> str:
    """Each row has its own scale, on which stock's bar is the full width."""
    rows, gpu = list(races(results)), results["machine"][0]["gpu"]
    height = TOP + ROW_HEIGHT * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" height="{height}" '
        f'font-family="sans-serif" font-size="13" fill="{INK}">',
        '<rect width="100%" height="100%" rx="6" fill="white"/>',  # or the text would vanish on a dark page
        _text(16, 24, f"Time for a step on an {gpu}, with random weights. Shorter is better.", 'font-weight="bold"'),
        _bar(BARS_LEFT, 36, BAR_HEIGHT, STOCK, "ComfyUI's own operations, in INT8"),
        _bar(BARS_LEFT + 270, 36, BAR_HEIGHT, OURS, "QuickDiT"),
    ]
    for index, (label, stock_ms, our_ms) in enumerate(rows):
        y, caption = TOP + ROW_HEIGHT * index, f"{our_ms:.1f} ms, {stock_ms / our_ms:.2f}x"
        parts += [
            _text(BARS_LEFT - 10, y + 21, label, 'text-anchor="end"'),
            _bar(BARS_LEFT, y, STOCKS_BAR, STOCK, f"{stock_ms:.1f} ms"),
            _bar(BARS_LEFT, y + BAR_HEIGHT + 2, STOCKS_BAR * our_ms / stock_ms, OURS, caption),
        ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw(json.loads(RESULTS.read_bytes())), encoding="utf-8", newline="\n")
