"""Tells ComfyUI to run a loader again when a file that it opened has changed since.

The files' own stamps would not do as a fingerprint: a linked input has no value yet when ComfyUI asks, and a
download's arrival would look like a change.
"""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ...engine.hub.hashes import Stamp, stamp_of

Choice = tuple[str | None, ...]  # the inputs by which a loader picks its model
_stamps: dict[Choice, dict[Path, Stamp | None]] = {}
_changes: Counter[Choice] = Counter()


def _stamp(path: Path) -> Stamp | None:
    try:
        return stamp_of(path)
    except OSError:
        return None


def watch(choice: Choice, paths: Iterable[Path]) -> None:
    stamps = {path: _stamp(path) for path in paths}
    if _stamps.get(choice, stamps) != stamps:  # another loader opened the old file, and ComfyUI keeps its model
        _changes[choice] += 1
    _stamps[choice] = stamps


def changes_of(choice: Choice) -> int:
    """With a linked input, any loader's change counts. It opens no file, since ComfyUI asks before every job."""
    for known, stamps in list(_stamps.items()):
        if any(_stamp(path) != stamp for path, stamp in stamps.items()):
            _changes[known] += 1
            del _stamps[known]
    return _changes.total() if None in choice else _changes[choice]
