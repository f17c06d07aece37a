"""Tells ComfyUI to run the loaders again when a file that one of them opened has changed since.

A fingerprint from a node's inputs would not do: a linked input has no value yet when ComfyUI asks, and a download's
own arrival would look like a change.
"""

from collections.abc import Iterable
from pathlib import Path

from ..engine.files.hashes import Stamp, stamp_of


def _stamp(path: Path) -> Stamp | None:
    try:
        return stamp_of(path)
    except OSError:
        return None


class _Watch:
    def __init__(self) -> None:
        self._stamps: dict[Path, Stamp | None] = {}
        self._changes = 0

    def add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self._stamps.setdefault(path, _stamp(path))

    def changes(self) -> int:
        """It opens no file, since ComfyUI asks before every job."""
        if any(_stamp(path) != stamp for path, stamp in self._stamps.items()):
            self._changes += 1
            self._stamps.clear()  # every loader now runs again, and adds its own
        return self._changes


opened_files = _Watch()
