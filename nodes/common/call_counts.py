"""Counts which way each call of a sampling job went, and says so when the job is done."""

from collections import Counter
from typing import Any

from comfy.patcher_extension import WrappersMP

from ...engine.single_layers import allocate_constants
from ...kernels.operations import operations_for
from .job_report import last_job, record_jobs
from .messages import show, warn


class CallCounts:
    def __init__(self, what: str) -> None:
        self._what, self.taken, self._model_ran = what, 0, False
        self.passed_on: Counter[str] = Counter()  # by reason

    @property
    def total(self) -> int:
        return self.taken + self.passed_on.total()

    def watch(self, patcher: Any) -> None:
        """In place of an earlier count of the same thing."""
        key = f"quickdit {self._what}"
        wrappers = {WrappersMP.OUTER_SAMPLE: self._around_job, WrappersMP.APPLY_MODEL: self._around_model}
        for kind, wrapper in wrappers.items():
            patcher.remove_wrappers_with_key(kind, key)
            patcher.add_wrapper_with_key(kind, key, wrapper)
        record_jobs(patcher)

    def _around_model(self, apply_model: Any, *args: Any, **kwargs: Any) -> Any:
        self._model_ran = True
        return apply_model(*args, **kwargs)

    def _around_job(self, sample: Any, *args: Any, **kwargs: Any) -> Any:
        device = sample.class_obj.model_patcher.load_device
        allocate_constants(device)
        self.taken, self.passed_on, self._model_ran = 0, Counter(), False
        result = sample(*args, **kwargs)
        if not (total := self.total) and not self._model_ran:  # a schedule of no steps
            return result
        report = f"QuickDiT ran {self.taken} of {total} {self._what} calls on {operations_for(device).name}"
        report += "".join(f"; {count} {reason}" for reason, count in self.passed_on.most_common()) + "."
        if not total:
            report = f"No {self._what} call reached QuickDiT. A later node replaced it, or this model does not use it."
        last_job.current()[self._what] = report
        (show if self.taken else warn)(report)
        return result
