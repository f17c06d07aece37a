"""Small files that save work in the next process. Losing one only costs time."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

from huggingface_hub import cached_assets_path

DIGEST_BYTES = 32


def _path(topic: str, key: object) -> Path:
    return cached_assets_path("quickdit", topic) / hashlib.sha256(repr(key).encode()).hexdigest()


def read(topic: str, key: object) -> bytes | None:
    """None too for a file that is damaged, or that another process is still writing."""
    with suppress(OSError, ValueError):
        stored = _path(topic, key).read_bytes()
        if hashlib.sha256(stored[DIGEST_BYTES:]).digest() == stored[:DIGEST_BYTES]:
            return stored[DIGEST_BYTES:]
    return None


def write(topic: str, key: object, content: bytes) -> None:
    try:
        _path(topic, key).write_bytes(hashlib.sha256(content).digest() + content)
    except (OSError, ValueError) as error:
        logging.getLogger("quickdit").warning("QuickDiT cannot save its %s, so it will redo them: %s", topic, error)
