"""A pin is a file's SHA-256."""

import hashlib
import re
from pathlib import Path

CHUNK = 1 << 24


def check_pin(path: Path, pin: str | None) -> None:
    """Refuses a file that differs from its pin. An empty pin accepts any file."""
    if not pin or pin.isspace():
        return
    expected = pin.strip().lower().removeprefix("sha256:").strip()
    if not re.fullmatch("[0-9a-f]{64}", expected):
        # The value is not repeated: what was pasted by mistake may be a token.
        raise ValueError(f"sha256 must be 64 hexadecimal digits, or empty. These {len(expected)} characters are not")
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
    if digest.hexdigest() != expected:
        raise ValueError(f"{path.name} is not the pinned file: its SHA-256 is {digest.hexdigest()}, not {expected}")
