"""Counts which way each call of a sampling job went, and says so when the job is done."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from comfy.patcher_extension import WrappersMP

from ...engine.single_layers import allocate_constants
from ...kernels.operations import operations_for
from .job_report import last_job
from .messages import show, warn


class CallCounts:
    def __init__(self, what: str) -> None:
        self._what, self.taken = what, 0
        self.passed_on: Counter[str] = Counter()  # by reason

    def watch(self, patcher: Any) -> None:
        """In place of an earlier count of the same thing."""
        key = f"quickdit {self._what}"
        patcher.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, key)
        patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, key, self._around_job)

    def _around_job(self, sample: Any, *args: Any, **kwargs: Any) -> Any:
        device = sample.class_obj.model_patcher.load_device
        allocate_constants(device)
        self.taken, self.passed_on = 0, Counter()
        result = sample(*args, **kwargs)
        report = f"QuickDiT's {self._what} took {self.taken} calls, on {operations_for(device).name}"
        if self.passed_on:
            reasons = ", ".join(f"{count} for {reason}" for reason, count in self.passed_on.most_common())
            report += f", and left {self.passed_on.total()} to ComfyUI: {reasons}"
        elif not self.taken:
            report = f"No call reached QuickDiT's {self._what}: a later node replaced it, or this model bypasses it"
        last_job.note(self._what, report)
        tell: Callable[[str], None] = show if self.taken else warn
        tell(report)
        return result
