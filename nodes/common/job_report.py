"""What the report node is told: of a MODEL by its attachments, and of the last sampling job here."""

from dataclasses import dataclass, field

from comfy_execution.utils import get_executing_context

from ...engine.selection import Selection

IDENTITY, SELECTION = "quickdit_identity", "quickdit_selection"  # a line of text, and a `Selection`


def as_stock(reason: str, attention: str = "as stock") -> Selection:
    return Selection("as stock", attention, reason, [])


@dataclass
class _LastJob:
    sampler: object = None
    facts: dict[str, str] = field(default_factory=dict)  # by topic

    def note(self, topic: str, fact: str) -> None:
        if (running := get_executing_context()) != self.sampler:
            self.sampler, self.facts = running, {}
        self.facts[topic] = fact


last_job = _LastJob()
