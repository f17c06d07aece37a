"""Waits for the network in a way that Cancel can end."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Thread
from typing import TypeVar

POLL_SECONDS = 0.2
T = TypeVar("T")


def wait_for(request: Callable[[], T], poll: Callable[[], None]) -> T:
    """`poll` may raise to stop waiting. A read that hangs cannot be ended, so it is left to its timeout."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(request())
        except BaseException as error:
            outcome.set_exception(error)

    poll()
    # Not a pool's thread, which Python would wait for at exit. The context tells ComfyUI whose warning it is.
    Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    while not wait([outcome], POLL_SECONDS).done:
        poll()
    return outcome.result()
