"""The timed part of a report, for `doctor --bench` and the report node."""

from typing import Any

import torch

from ...doctor.findings import Sections
from ...doctor.tables import markdown
from ...doctor.timings import timings
from ...log import OnProgress, unreported
from ...selection import default_dtype
from .entries import REPEATS, race_on


def add_race(
    device: torch.device, findings: dict[str, Any], sections: Sections, on_progress: OnProgress = unreported
) -> None:
    """Adds to both as it goes, so that a failure loses nothing that was measured."""
    findings["timings"] = timings(device, default_dtype(device))
    sections["Timings"] = markdown(findings["timings"]).splitlines()
    findings["race"], findings["fastest"] = race_on(device, on_progress)
    method = f"A step here is {REPEATS} blocks of the model's 32, on random weights.\n"
    sections |= {"Race": [method, *markdown(findings["race"]).splitlines()], "Fastest": [findings["fastest"]]}
