"""Writing a model file so that it appears whole or not at all, and never in place of another."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .hashes import remember, stamp_of

SPARE_BYTES = 64 << 20  # left free, since a full disk breaks other programs


def require_space(folder: Path, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed + SPARE_BYTES:
        raise OSError(f"{folder} has {free / 1e9:.2f} GB free, and this needs {(needed + SPARE_BYTES) / 1e9:.2f} GB")


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    lock = FileLock(f"{path}.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise OSError(f"another process is writing {path}. Try again when it is done") from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()


def publish(partial: Path, path: Path, digest: str) -> None:
    """`partial` must end in `.part`, so that ComfyUI does not list it."""
    with partial.open("rb+") as file:
        os.fsync(file.fileno())  # or a power cut could leave the new name on missing bytes
    if os.path.lexists(path):
        raise FileExistsError(f"{path} appeared meanwhile, and QuickDiT never overwrites a file")
    partial.rename(path)
    remember(path, stamp_of(path), digest)
