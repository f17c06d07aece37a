"""ComfyUI's modules may read their weights from the file on every step, so writing into it changes them."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from comfy.patcher_extension import WrappersMP

from ...engine.hub.hashes import Stamp, stamp_of


def _require_not_overwritten(path: Path, opened: Stamp) -> None:
    """A file that was deleted, or whose name another file took, keeps its bytes for as long as it is mapped."""
    with suppress(FileNotFoundError):
        now = stamp_of(path)
        if now[3] == opened[3] and now[:2] != opened[:2]:  # the same inode, with another size or modification time
            raise ValueError(f"{path.name} changed on disk while it was in use. Queue the job again")


def _sample(path: Path, opened: Stamp, sample: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _require_not_overwritten(path, opened)
    result = sample(*args, **kwargs)
    _require_not_overwritten(path, opened)
    return result


def stop_if_overwritten(model: Any, path: Path, opened: Stamp) -> None:
    model.add_wrapper(WrappersMP.OUTER_SAMPLE, partial(_sample, path, opened))
