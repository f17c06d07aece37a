"""ComfyUI only logs a LoRA's key that it cannot place or merge, even for lack of memory, and goes on without it."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def complaints() -> Iterator[list[str]]:
    """Takes this thread's warnings and errors out of the log, whatever its level."""
    root, thread, lines = logging.getLogger(), threading.get_ident(), []

    def take(record: logging.LogRecord) -> bool:
        if ours := record.thread == thread and record.levelno >= logging.WARNING:
            lines.append(record.getMessage())
        return not ours and record.levelno >= level and record.levelno > disabled

    level, disabled = root.level, root.manager.disable
    root.filters.insert(0, take)  # ahead of an enclosing one, which would take the records first
    root.setLevel(min(level, logging.WARNING))
    logging.disable(min(disabled, logging.INFO))
    try:
        yield lines
    finally:
        logging.disable(disabled)
        root.setLevel(level)
        root.removeFilter(take)
