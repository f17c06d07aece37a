"""A pin is a model's SHA-256."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

from ..files.model_files import ModelFiles
from ..log import OnProgress, unreported
from . import catalog
from .hashes import combined, sha256_of_each


class OtherFile(ValueError):
    """Than the pinned one."""


class Identity(NamedTuple):
    sha256: str
    known: catalog.Known | None
    doubt: str | None  # why the file may not be what its name says

    def __str__(self) -> str:
        return str(self.known or "not in QuickDiT's catalog")


def parse_pin(text: str | None) -> str | None:
    """None for an empty pin, which accepts any file."""
    if not text or text.isspace():
        return None
    # With the quotes of a copied value, or the rest of `sha256sum`'s line.
    typed = re.fullmatch(r"""\W*(?:sha-?256\W*)?([0-9a-f]{64})(?:\W*|[ \t]+\S[^\n]*\s*)""", text.lower())
    # Or the loader's whole line. Not just any text with a hash: a refusal names the wrong file's too.
    lines = list(re.finditer(r"sha-256(?: to pin|, as pinned):\s*([0-9a-f]{64})\b", text.lower()))
    typed = lines[0] if len(lines) == 1 else typed
    if not typed:
        # The value is not repeated: what was pasted by mistake may be a token.
        raise ValueError(f"sha256 must be 64 hexadecimal digits. These {len(text.strip())} characters are not")
    return typed[1]


def _doubt(files: ModelFiles, digests: dict[str, str], known: catalog.Known | None) -> str | None:
    published = catalog.known_files()
    for path in files.weights:
        namesakes = [other for other in published if PurePosixPath(other.path).name == path.name]
        if not namesakes or any(other.sha256 == digests[path.name] for other in namesakes):
            continue
        if known:
            return f"{path.name} is not what its name says: it is {known}"
        if not files.shard_index and any(other.size == path.stat().st_size for other in namesakes):
            return f"{path.name} has the name and size of a published file, but other bytes. It may be damaged"
    return None


def check_pin(
    files: ModelFiles, pin: str | None, on_progress: OnProgress = unreported, fresh: bool = False
) -> Identity:
    """Says what the files are, and refuses them if they differ from the pin."""
    expected = parse_pin(pin)
    digests = {path.name: digest for path, digest in sha256_of_each(files.paths, on_progress, fresh).items()}
    known = catalog.identify([digests[path.name] for path in files.weights])
    identity = Identity(combined(digests), known, _doubt(files, digests, known))
    if expected is None or expected == identity.sha256:
        return identity

    message = f"{files.name} is not the pinned file: its SHA-256 is {identity.sha256}, not {expected}."
    wanted = catalog.identify_pin(expected)
    if wanted:
        message += f" The pin asks for {wanted}."
    if known:
        message += f" The file is {known}."
    elif wanted and wanted.size == sum(path.stat().st_size for path in files.paths):
        message += " The file has that size but other bytes, so it is damaged or a fine-tune."
    if files.shard_index:
        message += f" A sharded model's pin covers {', '.join(sorted(digests))}."
    raise OtherFile(message)
