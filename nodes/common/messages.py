"""Messages that a user sees: in the log, and on the node that is running."""

import logging

from comfy_execution.utils import get_executing_context
from server import PromptServer

from ...engine.log import logger


class OfOneNode(dict[str, str]):
    """Texts by topic, from the last node that added one."""

    _node: object = None

    def current(self) -> "OfOneNode":
        """Emptied if another node, or another job, is running now."""
        if (running := get_executing_context()) != self._node:
            self._node = running
            self.clear()
        return self


_shown = OfOneNode()  # a node shows one text, so each message is sent with those before it


def show(message: str, level: int = logging.INFO) -> None:
    if (running := get_executing_context()) is None or message not in _shown.current():
        logger.log(level, message)
        if running is not None:
            _shown[message] = message
            PromptServer.instance.send_progress_text("\n\n".join(_shown), running.node_id)


def warn(message: str) -> None:
    show(message, logging.WARNING)
