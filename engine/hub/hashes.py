"""SHA-256 of whole files, remembered between processes until a file changes."""

import hashlib
import time
from collections.abc import Iterable
from pathlib import Path

from ...kernels.common import disk_cache
from ..log import OnProgress, unreported

CHUNK = 4 << 20
CLOCK_TICK = 0.02  # seconds; two writes closer than this may leave the same time stamps

Stamp = tuple[int, int, int, int]
_entries: dict[str, bytes] = {}  # this process's own, for a disk cache that cannot be written


def stamp_of(path: Path) -> Stamp:
    """The change time moves with every write and cannot be set back. On Windows it is the creation time."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def remember(path: Path, stamp: Stamp, digest: str) -> None:
    key, entry = str(path.resolve()), f"{stamp}={digest}".encode()
    disk_cache.write("hashes", key, entry)
    _entries.pop(key, None)
    if disk_cache.read("hashes", key) != entry:
        _entries[key] = entry


def _recall(path: Path) -> str | None:
    key = str(path.resolve())
    stamp, _, digest = (_entries.get(key) or disk_cache.read("hashes", key) or b"").decode().partition("=")
    return digest if stamp == str(stamp_of(path)) else None


def hash_afresh(path: Path, on_progress: OnProgress = unreported) -> tuple[Stamp, str]:
    stamp, digest = stamp_of(path), hashlib.sha256()
    if abs(time.time() - stamp[2] / 1e9) < CLOCK_TICK:
        time.sleep(CLOCK_TICK)
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
            on_progress(file.tell(), stamp[0])
    if stamp_of(path) != stamp:
        raise ValueError(f"{path.name} changed while it was being hashed. Is it still being written?")
    return stamp, digest.hexdigest()


def sha256_of(path: Path, on_progress: OnProgress = unreported, fresh: bool = False) -> str:
    if fresh or (digest := _recall(path)) is None:
        stamp, digest = hash_afresh(path, on_progress)
        remember(path, stamp, digest)
    return digest


def sha256_of_each(paths: Iterable[Path], on_progress: OnProgress = unreported, fresh: bool = False) -> dict[Path, str]:
    """With one count of bytes over all of them."""
    sizes = {path: path.stat().st_size for path in paths}
    digests, before, total = {}, 0, sum(sizes.values())
    for path, size in sizes.items():
        digests[path] = sha256_of(path, lambda done, _: on_progress(before + done, total), fresh)  # noqa: B023
        before += size
    return digests


def combined(digests: dict[str, str]) -> str:
    """The pin of files by name: one file's own hash, or the hash of what `sha256sum` prints for several."""
    if len(digests) == 1:
        return next(iter(digests.values()))
    return hashlib.sha256("".join(f"{digests[name]}  {name}\n" for name in sorted(digests)).encode()).hexdigest()
