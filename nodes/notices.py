"""Warnings that a user sees: in the log, and on the node that is running."""

from comfy_execution.utils import get_executing_context
from server import PromptServer

from ..engine.log import logger


def warn(message: str) -> None:
    logger.warning(message)
    if (running := get_executing_context()) is not None:
        PromptServer.instance.send_progress_text(message, running.node_id)
