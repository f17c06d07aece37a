"""A file of jobs: a prompt a line, or JSON Lines."""

import json
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

from ..engine.files.model_files import is_plain_name, typed_path
from .jobs import MAX_SEED, Job, Size, parse_size
from .pictures import format_of

LARGEST = 256 << 20  # bytes
MOST_FAULTS = 10  # that one message lists
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
KEYS = ("prompt", "seed", "size", "references", "name")
EXAMPLE = '{"prompt": "a red fox", "seed": 7}'


def _text(line: bytes) -> str:
    try:
        if "\0" not in (text := line.decode("utf-8-sig")):
            return text.strip()
    except UnicodeDecodeError:
        pass
    raise ValueError("it is not UTF-8 text. Save the file as UTF-8")


def _known_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key.strip().lower() for key, _ in pairs]
    for index, key in enumerate(keys):
        if key not in KEYS:
            raise ValueError(f"it has the key {key[:40]!r}, and the keys are {', '.join(KEYS)}")
        if key in keys[:index]:
            raise ValueError(f"it has the key {key} twice")
    return {key: value for key, (_, value) in zip(keys, pairs, strict=True) if value not in (None, "")}


def _fields(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text, object_pairs_hook=_known_keys)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg}: column {error.colno}). A line looks like {EXAMPLE}") from None
    if not isinstance(fields, dict) or not isinstance(prompt := fields.get("prompt"), str) or prompt.isspace():
        raise ValueError(f"it needs a prompt as text, as in {EXAMPLE}")
    return fields


def _seed(value: object) -> int:
    """Spreadsheets and pandas write 7 as "7" or 7.0. Past 2^53 a float has lost digits."""
    digits = re.fullmatch(r"\s*([0-9]{1,20})(\.0+)?\s*", str(value))
    if not digits or int(digits[1]) > (2**53 if isinstance(value, float) else MAX_SEED):
        raise ValueError(f"seed must be a whole number from 0 to {MAX_SEED}, not {str(value)[:40]}")
    return int(digits[1])


def _size(value: object) -> Size:
    try:
        return parse_size("x".join(map(str, value)) if isinstance(value, list) else str(value))
    except ValueError as error:
        raise ValueError(f"size {error}") from None


def _references(value: object, folder: Path) -> tuple[Path, ...]:
    names: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in names):
        raise ValueError('references must be a list of file names, such as ["cat.png"]')
    return tuple(folder / typed_path(name.replace("\\", "/")) for name in names)


def _file_name(value: object) -> str:
    name = re.sub(r"(?i)\.png$", "", str(value).strip())
    if type(value) not in (str, int) or not is_plain_name(name) or not name.isprintable() or len(name.encode()) > 200:
        raise ValueError(f"name must be a short file name without a folder, not {str(value)[:40]!r}")
    if format_of(Path(name)):
        raise ValueError(f"the name {name} asks for another format, but a batch's pictures are PNG files")
    return f"{name}.png"


def _job(fields: dict[str, Any], number: int, defaults: Job, folder: Path) -> Job:
    return Job(
        fields["prompt"].strip(),
        _seed(fields["seed"]) if "seed" in fields else defaults.seed,
        _size(fields["size"]) if "size" in fields else defaults.size,
        _references(fields["references"], folder) if "references" in fields else defaults.references,
        defaults.output / _file_name(fields.get("name", f"{number:05}")),
    )


def _same_on_any_disk(path: Path) -> str:
    return unicodedata.normalize("NFC", str(path.resolve())).casefold()


def read_jobs(path: Path, defaults: Job, check: Callable[[Job], None]) -> list[Job]:
    """All of them, or an error that names the bad lines. `defaults.output` is the pictures' folder."""
    with path.open("rb") as file:
        if len(content := file.read(LARGEST + 1)) > LARGEST:
            raise ValueError(f"{path.name} is larger than the limit of {LARGEST >> 20} MiB. Split it")
    # In a text file a prompt may begin with a brace, as in "{red|blue} car".
    is_json = path.suffix.lower() in JSON_SUFFIXES or re.search(rb'(?im)^\W*\{.*"prompt"\s*:', content[:4096])
    jobs, line_of_output, faults = dict[int, Job](), dict[str, int](), dict[int, object]()
    for line, raw in enumerate(content.splitlines(), 1):
        if len(faults) == MOST_FAULTS:
            break
        try:
            if text := _text(raw):
                job = _job(_fields(text) if is_json else {"prompt": text}, len(jobs) + 1, defaults, path.parent)
                jobs[line] = job
                check(job)
                if (first := line_of_output.setdefault(_same_on_any_disk(job.output), line)) != line:
                    raise ValueError(f"its picture would be {job.output.name}, as that of line {first} is")
        except (OSError, ValueError, RecursionError, Image.DecompressionBombError) as error:
            faults[line] = error
    for line, job in jobs.items():
        for reference in job.references if line not in faults else ():
            if other := line_of_output.get(_same_on_any_disk(reference)):
                faults[line] = f"line {other}'s picture would replace its reference {reference.name}"
    if faults:
        listed = "".join(f"\n  line {line}: {faults[line]}" for line in sorted(faults)[:MOST_FAULTS])
        raise ValueError(f"Nothing was drawn, because {path.name} has mistakes:{listed}")
    if not jobs:
        raise ValueError(f"{path.name} has no prompts")
    return list(jobs.values())
