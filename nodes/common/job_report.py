"""What the report node is told: of a MODEL by its attachments, and of the last sampling job here."""

from dataclasses import dataclass, field

from comfy_execution.utils import get_executing_context

from ...engine.selection import Path

IDENTITY, PATH = "quickdit_identity", "quickdit_path"  # a line of text, and a `Path`


def as_stock(reason: str, attention: str = "as stock") -> Path:
    return Path("as stock", attention, reason, [])


@dataclass
class _LastRun:
    sampler: object = None
    facts: dict[str, str] = field(default_factory=dict)  # by topic

    def note(self, topic: str, fact: str) -> None:
        if (running := get_executing_context()) != self.sampler:
            self.sampler, self.facts = running, {}
        self.facts[topic] = fact


last_run = _LastRun()
