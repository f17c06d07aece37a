import logging
from collections.abc import Iterable

# Not `__name__`: ComfyUI names this package after the folder it was cloned into.
logger = logging.getLogger("quickdit")


def some(names: Iterable[object]) -> str:
    """The first few of a list that may be long."""
    listed = [str(name) for name in names]
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")
