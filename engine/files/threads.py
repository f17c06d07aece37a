"""Runs a few jobs at once, for copies and for numpy, which both let other threads run."""

import _thread
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any


def _run(job: Callable[[], Any], outcomes: SimpleQueue[Any]) -> None:
    try:
        outcomes.put(job())
    except Exception as error:
        outcomes.put(error)


def in_threads(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """Their results, in any order. This thread does the first, so that a lone job waits for no other.

    The threads are bare, since Ctrl-C can leave a pool's or a `Thread`'s locks held, and then closing hangs.
    """
    outcomes = SimpleQueue[Any]()
    for job in jobs[1:]:
        _thread.start_new_thread(_run, (job, outcomes))
    _run(jobs[0], outcomes)
    results = [outcomes.get() for _ in jobs]
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results
