"""The log, and progress."""

import logging
from collections.abc import Callable, Iterable

# Not `__name__`: ComfyUI names this package after the folder it was cloned into.
logger = logging.getLogger("quickdit")
OnProgress = Callable[[int, int], None]  # given what is done and the total, or 0 while waiting. It may raise


def some(names: Iterable[object]) -> str:
    """The first few of a list that may be long."""
    listed = [str(name) for name in names]
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")


def in_one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def unreported(done: int, total: int) -> None:
    pass
