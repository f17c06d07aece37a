"""What the report node is told: of a MODEL by its attachments, and of the last sampling job here."""

import statistics
import time
from itertools import pairwise
from typing import Any

from comfy.patcher_extension import WrappersMP
from comfy_execution.utils import get_executing_context

from ...engine.selection import Selection

IDENTITY, SELECTION = "quickdit_identity", "quickdit_selection"  # each is text
_FIRST_TOPICS = ["model", "selection", "time"]
_CALLBACK = 5  # its place among the arguments of ComfyUI's `outer_sample`


class _LastJob(dict[str, str]):
    """Texts by topic, from the last node that added one."""

    _node: object = None

    def current(self) -> "_LastJob":
        """Emptied if another node, or another job, is running now."""
        if (running := get_executing_context()) != self._node:
            self._node = running
            self.clear()
        return self

    def lines(self) -> list[str]:
        return [self[topic] for topic in dict.fromkeys([*_FIRST_TOPICS, *self]) if topic in self]


last_job = _LastJob()


def described(selection: Selection) -> str:
    chosen = f"Precision {selection.precision.NAME}, attention {selection.attention}."
    return " ".join([chosen, selection.reason, *selection.notices])


def _timing(marks: list[float]) -> str:
    """marks: in seconds, the start and then each step's end. The first step also loads, compiles and prefills."""
    steps = [end - start for start, end in pairwise(marks)]
    if not steps:
        return "No step was finished."
    first = f"The first step took {steps[0]:.2f} s, with its loading and preparing."
    if len(steps) == 1:
        return first
    return f"Time a step: {statistics.median(steps[1:]) * 1e3:.0f} ms, over {len(steps)} steps. {first}"


def _record(sample: Any, *args: Any, **kwargs: Any) -> Any:
    patcher, marks, job = sample.class_obj.model_patcher, [time.perf_counter()], last_job.current()
    before, (callback, *after) = args[:_CALLBACK], args[_CALLBACK:]
    job["model"] = patcher.get_attachment(IDENTITY) or f"{type(patcher.model).__name__}, from another loader."
    if selection := patcher.get_attachment(SELECTION):
        job["selection"] = selection  # as it was loaded; our engine replaces it with what really runs

    def after_step(*step: Any, **more: Any) -> Any:
        marks.append(time.perf_counter())
        return callback and callback(*step, **more)

    ending = " The job stopped before its end."
    try:
        result = sample(*before, after_step, *after, **kwargs)
        ending = ""
        return result
    finally:
        job["time"] = _timing(marks) + ending


def record_jobs(patcher: Any) -> None:
    """Makes each sampling job of this MODEL the report's last job."""
    patcher.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, __name__)
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, __name__, _record)


def identify(patcher: Any, identity: str) -> None:
    patcher.set_attachments(IDENTITY, identity)
    record_jobs(patcher)
