"""The pins of several files, in `sha256sum`'s text: a hash, then `folder/name`, a line each."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

LONGEST_TEXT = 200_000  # characters
FORMER_FOLDERS = {"unet": "diffusion_models", "clip": "text_encoders", "t2i_adapter": "controlnet"}
_HASH = "(?P<sha256>[0-9a-f]{64})"
# `sha256sum` marks binary mode with a star, and starts with a backslash if the name has one. The second is `--tag`'s.
_LINES = [re.compile(x, re.I) for x in (rf"\\?{_HASH}\s+\*?(?P<name>.+)", rf"\\?sha256 ?\((?P<name>.+)\) ?= {_HASH}")]


class Pin(NamedTuple):
    name: str
    sha256: str


def plain_name(name: str) -> str:
    """With forward slashes, and with no way out of the folder that it is joined to."""
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _keys(name: str) -> Iterator[str]:
    """What a line's name may mean, since people also run `sha256sum` from above `models`."""
    parts = _key(name).split("/")
    for start in (0, *(place + 1 for place, part in enumerate(parts[:-1]) if part == "models")):
        yield "/".join([FORMER_FOLDERS.get(parts[start], parts[start]), *parts[start + 1 :]])


def _read(text: str) -> Iterator[Pin]:
    if len(text) > LONGEST_TEXT:
        raise ValueError(f"pins holds {len(text):,} characters, and the limit is {LONGEST_TEXT:,}")
    for number, line in enumerate(text.replace("\ufeff", "").splitlines(), 1):
        if (line := line.strip()) and not line.startswith("#"):
            match = _LINES[0].fullmatch(line) or _LINES[1].fullmatch(line)
            if not match or not 0 < len(name := plain_name(match["name"].strip("\"'"))) < 1000:
                # The line is not repeated: what was pasted by mistake may be a token.
                raise ValueError(
                    f"Line {number} of pins is not a SHA-256 of 64 hexadecimal digits followed by a file, such as "
                    "loras/style.safetensors. Correct that line, or press Unpin on this node, run, and press Pin."
                )
            yield Pin(name, match["sha256"].lower())


def as_text(digests: Mapping[str, str]) -> str:
    return "".join(f"{digests[name]}  {name}\n" for name in sorted(digests))


class PinList:
    def __init__(self, text: str) -> None:
        self.pins = list(dict.fromkeys(_read(text)))
        self._by_key: dict[str, list[Pin]] = defaultdict(list)
        for pin in self.pins:
            for key in _keys(pin.name):
                self._by_key[key].append(pin)

    def of(self, name: str) -> list[Pin]:
        """The lines for `folder/name`, all of one hash. Case counts only between lines that differ in nothing else."""
        lines = self._by_key.get(_key(name)) or self._by_key.get(_key(posixpath.basename(name)), [])
        closest = [pin for pin in lines if pin.name == name] or lines
        if len({pin.sha256 for pin in closest}) > 1:
            raise ValueError(f"pins gives {name} more than one hash. Keep one of its lines.")
        return closest

    def in_any_folder(self, name: str) -> list[Pin]:
        """The lines for a file, or a folder of files, that is not here, so that its model folder is unknown."""
        wanted = f"{_key(name)}/"
        keys = (key for key in self._by_key if any(f"{x}/".startswith(wanted) for x in (key, key.partition("/")[2])))
        return [pin for key in keys for pin in self._by_key[key]]
