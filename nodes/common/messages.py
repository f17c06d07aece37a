"""Messages that a user sees: in the log, and in the editor."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from ...engine.log import logger
from .editor import send_state, send_text
from .job_messages import FACT, WARNING, Job, job_of


def _running() -> tuple[Job, str] | None:
    """A node that another one made, as in a loop, speaks as its maker."""
    if (context := get_executing_context()) is None:
        return None
    return job_of(context.prompt_id), get_progress_state().dynprompt.get_display_node_id(context.node_id)


def _send(job: Job, node_id: str) -> None:
    send_state(job)
    send_text(job, node_id)


def show(message: str, level: int = logging.INFO) -> None:
    """Once for a node in a job, however often it is called."""
    if (running := _running()) is None:
        return logger.log(level, message)
    job, node_id = running
    if message not in (messages := job.said_by(node_id).messages):
        logger.log(level, message)
        messages[message] = WARNING if level >= logging.WARNING else FACT
        _send(job, node_id)


def warn(message: str) -> None:
    show(message, logging.WARNING)


@contextmanager
def while_running(message: str) -> Iterator[None]:
    """Shows a message until the block ends, in whichever way."""
    show(message)
    try:
        yield
    finally:
        if running := _running():
            job, node_id = running
            job.said_by(node_id).messages.pop(message, None)
            _send(job, node_id)


def offer_pin(pin: str) -> None:
    """What the running node's Pin button will store."""
    if running := _running():
        job, node_id = running
        job.said_by(node_id).pin = pin
        send_state(job)
