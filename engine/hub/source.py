"""From what a user or a stranger's workflow typed to a download that stays inside the model folders."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from ..files.model_files import GGUF_SUFFIX, index_name, is_plain_name
from . import catalog
from .catalog import Download
from .pins import parse_pin

HUB_DOMAINS = ("huggingface.co", "www.huggingface.co", "hf.co")
_REPO = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


class Link(NamedTuple):
    repo: str
    view: str  # such as tree, blob or resolve
    revision: str
    file: str


def without_quotes(typed: str) -> str:
    """Also with forward slashes."""
    return typed.strip().strip("\"'").replace("\\", "/")


def read_link(text: str) -> Link | None:
    """None unless it is to the hub. Only its path is used: requests go to the hub's configured endpoint."""
    try:
        url = urlsplit(text if "://" in text else f"https://{text}")
    except ValueError:  # whose text may hold a token
        return None
    owner, name, *rest = [*unquote(url.path).strip("/").split("/", 4), "", "", "", ""][:5]
    return Link(f"{owner}/{name}", *rest) if url.hostname in HUB_DOMAINS else None


def _fields_of_url(text: str) -> dict[str, str]:
    if (link := read_link(text)) is None:
        raise ValueError("a link must be to huggingface.co. For a mirror, set HF_ENDPOINT and give the repo's name")
    # A link to a branch leaves the commit to its own field.
    revision = link.revision.lower() if re.fullmatch("[0-9a-fA-F]{40}", link.revision) else ""
    return {"repo": link.repo, "revision": revision, "file": "" if link.view == "tree" else link.file}


def _merged(typed: dict[str, str]) -> dict[str, str]:
    fields = {name: without_quotes(text) for name, text in typed.items()}
    fields["revision"] = fields["revision"].lower()
    links = [name for name in ("repo", "file") if "://" in fields[name] or fields[name].startswith(HUB_DOMAINS)]
    urls = [fields[name] for name in links]
    fields |= dict.fromkeys(links, "")
    for url in urls:
        for name, value in _fields_of_url(url).items():
            if value and fields[name] not in ("", value):
                raise ValueError(f"the link names another {name} than the {name} field does")
            fields[name] = value or fields[name]
    return fields


def from_catalog(name: str, sha256: str | None = None) -> Download:
    wanted = name.strip().lower().removesuffix(".safetensors")
    if (download := catalog.downloads().get(wanted)) is None:
        raise ValueError("the catalog has no entry of that name. `quickdit download --list` shows them")
    if parse_pin(sha256) not in (None, download.sha256):
        raise ValueError(f"{wanted} has the SHA-256 {download.sha256}, not {parse_pin(sha256)}")
    return download


def from_fields(repo: str, file: str, revision: str, sha256: str) -> Download:
    """No message repeats a refused value, since what was pasted by mistake may be a token."""
    fields = _merged({"repo": repo, "file": file, "revision": revision})
    repo, revision, parts = fields["repo"].strip("/"), fields["revision"], fields["file"].removeprefix("./").split("/")
    if not _REPO.fullmatch(repo) or not all(map(is_plain_name, repo.split("/"))) or re.fullmatch(r"hf_\w+", repo):
        raise ValueError("repo must be a Hugging Face name such as Comfy-Org/Qwen-Image-2.1")
    if not all(map(is_plain_name, parts)):
        raise ValueError("file must be a path inside the repo, such as diffusion_models/model.safetensors")
    if not parts[-1].endswith((".safetensors", ".json")) and not parts[-1].lower().endswith(GGUF_SUFFIX):
        raise ValueError("QuickDiT downloads only safetensors files with their JSON, and GGUF files")
    if not re.fullmatch("[0-9a-f]{40}", revision):
        raise ValueError("revision must be a commit's 40 hexadecimal digits, since a branch or a tag can move")
    if (pin := parse_pin(sha256)) is None:
        raise ValueError("a download needs its sha256, which Hugging Face shows for a single file")
    path = str(PurePosixPath(*parts[:-1], index_name(parts[-1]) or parts[-1]))
    for entry in catalog.downloads().values():
        # The same bytes belong in the same place, wherever they come from.
        if entry.sha256 == pin and PurePosixPath(entry.file).name == PurePosixPath(path).name:
            return entry._replace(repo=repo, revision=revision, file=path)
    # Under the repo's name, so that a stranger's file cannot take the place of a published one, and under the pin, so
    # that two uploads of one name can both be kept.
    return Download(repo, revision, path, pin, f"diffusion_models/{repo}/{pin[:12]}/{path}")
