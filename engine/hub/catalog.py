"""The published model files, by name and by hash. `catalog.json` says where its values came from."""

import json
from collections.abc import Collection
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ..files.model_files import index_name
from .hashes import combined

DATA = Path(__file__).with_name("catalog.json")


class Known(NamedTuple):
    repo: str
    revision: str
    path: str
    sha256: str
    size: int | None = None
    remark: str = ""

    def __str__(self) -> str:
        return f"{self.repo}/{self.path} at {self.revision[:8]}" + (f" ({self.remark})" if self.remark else "")


class Download(NamedTuple):
    repo: str
    revision: str
    file: str  # in the repo; a sharded model's index
    sha256: str  # the pin
    target: str  # below ComfyUI's `models`
    licence: str | None = None

    @property
    def announcement(self) -> str:
        return f"Downloading {self.file}, under the {self.licence or 'licence'} of https://huggingface.co/{self.repo}"


class Pipeline(NamedTuple):
    """A repo in diffusers' layout."""

    repo: str
    revision: str
    licence: str
    transformer: str  # the download that stands in for its own


@cache
def _data() -> dict[str, Any]:
    return json.loads(DATA.read_bytes())


def known_files() -> list[Known]:
    data = _data()
    published = [
        Known(repo["repo"], repo["revision"], file["path"], file["sha256"], file["bytes"], remark)
        for group, remark in (("current", ""), ("superseded", "since replaced by a newer upload"))
        for repo in data[group]
        for file in repo["files"]
    ]
    return published + [Known(e["repo"], e["revision"], "", e["sha256"], None, e["why"]) for e in data["unsupported"]]


def downloads() -> dict[str, Download]:
    """By name. Workflows store these names, so one must never come to mean other bytes."""
    entries = {}
    for repo in _data()["current"]:
        digests = {PurePosixPath(file["path"]): file["sha256"] for file in repo["files"]}
        for path, pin in digests.items():
            name, target = path.stem, str(path)
            if index_name(path.name) == path.name:
                name = f"{repo['repo'].split('/')[1].lower()}-diffusers"
                pin = combined({p.name: digest for p, digest in digests.items() if p.parent == path.parent})
                target = f"diffusion_models/{repo['repo']}/{path}"
            elif index_name(path.name) or path.suffix == ".json":
                continue
            entries[name] = Download(repo["repo"], repo["revision"], str(path), pin, target, repo["licence"])
    return entries


def pipelines() -> dict[str, Pipeline]:
    return {
        repo["repo"].split("/")[1].lower(): Pipeline(*(repo[field] for field in Pipeline._fields))
        for repo in _data()["current"]
        if "transformer" in repo
    }


def identify(digests: Collection[str]) -> Known | None:
    """What these weight files are, if the catalog knows each and they were published together."""
    found = [next((known for known in known_files() if known.sha256 == digest), None) for digest in digests]
    if len({known[:2] if known else None for known in found}) != 1 or found[0] is None:
        return None
    return found[0] if len(found) == 1 else found[0]._replace(path=str(PurePosixPath(found[0].path).parent))


def identify_pin(pin: str) -> Known | None:
    sharded = (Known(*entry[:4]) for entry in downloads().values() if entry.sha256 == pin)
    return identify([pin]) or next(sharded, None)
