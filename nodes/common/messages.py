"""Messages that a user sees: in the log, and on the node that is running."""

import logging
from dataclasses import dataclass, field

from comfy_execution.utils import get_executing_context
from server import PromptServer

from ...engine.log import logger


@dataclass
class _Shown:
    """A node shows one text, so each message is sent with those before it from the same run of that node."""

    run: object = None
    lines: list[str] = field(default_factory=list)


_shown = _Shown()


def show(message: str, level: int = logging.INFO) -> None:
    running = get_executing_context()
    if running != _shown.run:
        _shown.run, _shown.lines = running, []
    if running is not None and message in _shown.lines:
        return
    logger.log(level, message)
    if running is not None:
        _shown.lines.append(message)
        PromptServer.instance.send_progress_text("\n\n".join(_shown.lines), running.node_id)


def warn(message: str) -> None:
    show(message, logging.WARNING)
