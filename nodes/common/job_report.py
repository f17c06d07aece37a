"""What the report node is told: of a MODEL by its attachments, and of the last sampling job here."""

from ...engine.selection import Selection
from .messages import OfOneNode

IDENTITY, SELECTION = "quickdit_identity", "quickdit_selection"  # each is text
last_job = OfOneNode()


def described(selection: Selection) -> str:
    chosen = f"Precision {selection.precision.NAME}, attention {selection.attention}."
    return " ".join([chosen, selection.reason, *selection.notices])
