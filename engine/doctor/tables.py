"""Measurements as flat rows, and as Markdown."""

from typing import Any

Row = dict[str, Any]


def markdown(rows: list[Row]) -> str:
    def cell(value: object) -> str:
        return f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)

    lines = [list(rows[0]), ["---"] * len(rows[0]), *([cell(value) for value in row.values()] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
