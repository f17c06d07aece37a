"""Which files make up a model: one safetensors or GGUF file, or diffusers' config, index and shards."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..hub.hashes import Stamp, stamp_of

CONFIG = "config.json"
GGUF_SUFFIX = ".gguf"
LARGEST_JSON = 16 << 20
MOST_SHARDS = 64
_SHARD = re.compile(r"(?:(?P<stem>diffusion_pytorch_model)\.(?P<variant>\w+)|(?P<name>.*))-\d{5}-of-\d{5}\.safetensors")
_INDEX = re.compile(r".*\.safetensors\.index(\.\w+)?\.json")
# No separator, drive or stream, and none of Windows' device names or trailing dots and spaces.
_PLAIN_NAME = re.compile(r'(?!(con|prn|aux|nul|com\d|lpt\d) *(\.|$))[^\\/:*?"<>|\x00-\x1f]{1,200}(?<![. ])', re.I)


class ModelFiles(NamedTuple):
    name: str  # for messages
    weights: list[Path]
    shard_index: Path | None = None
    config: Path | None = None

    @property
    def paths(self) -> list[Path]:
        """What the pin covers."""
        return [*filter(None, [self.config]), self.shard_index, *self.weights] if self.shard_index else self.weights

    @property
    def is_gguf(self) -> bool:
        return is_gguf(self.weights[0])

    def stamps(self) -> list[Stamp]:
        """They differ once any of the weights' files has changed."""
        return [stamp_of(path) for path in self.weights]

    def require_unchanged(self, stamps: list[Stamp]) -> None:
        if self.stamps() != stamps:
            raise ValueError(f"{self.name} changed on disk after it was checked. Try again once it is fully written")


def is_gguf(path: Path) -> bool:
    """By its content, since people rename files to get them listed."""
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def typed_path(text: str | os.PathLike[str]) -> Path:
    """Without the spaces and quotes that come with a copied path."""
    text = text.strip().strip('"') if isinstance(text, str) else text
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises on a name such as ~model)


def is_plain_name(name: object) -> bool:
    """Whether it can only mean an entry of the folder it is joined to, on any system."""
    return isinstance(name, str) and bool(_PLAIN_NAME.fullmatch(name))


def is_macos_sidecar(name: str) -> bool:
    """macOS writes one beside each file that it copies to a foreign drive or into an archive."""
    return name.startswith("._")


def index_name(name: str) -> str | None:
    """The index that goes with a shard's or an index's name."""
    if shard := _SHARD.fullmatch(name):
        return ".".join(filter(None, [shard["stem"] or shard["name"], "safetensors.index", shard["variant"], "json"]))
    return name if _INDEX.fullmatch(name) else None


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_JSON:
        raise ValueError(f"{path.name} is larger than the limit of {LARGEST_JSON:,} bytes")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not JSON ({error}). Download it again") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} holds no JSON object")
    return content


def shard_names(index: Path) -> list[str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ValueError(f"{index.name} has no weight_map")
    for name in places.values():
        if not is_plain_name(name) or not name.endswith(".safetensors"):
            raise ValueError(f"{index.name} lists {name!r}, which is not a safetensors file in the same folder")
    if len(names := sorted(set(places.values()))) > MOST_SHARDS:
        raise ValueError(f"{index.name} lists {len(names)} shards, and the limit is {MOST_SHARDS}")
    return names


def _only_model_in(folder: Path) -> Path:
    if (folder / "transformer").is_dir():  # a whole pipeline
        folder = folder / "transformer"
    files = [x.name for x in folder.iterdir() if not is_macos_sidecar(x.name)]
    names = {index_name(name) or name for name in files if name.lower().endswith(".safetensors")}
    names = names or {name for name in files if name.lower().endswith(GGUF_SUFFIX)}
    if len(names) != 1:
        raise ValueError(f"the folder {folder} holds {len(names)} models. Name the file, or one of its shards")
    return folder / names.pop()


def find_files(path: Path) -> ModelFiles:
    """From a file, a folder, or any shard of one. Links are not resolved: a hub cache's targets have no siblings."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if path.is_dir():
        path = _only_model_in(path)
    if is_macos_sidecar(path.name):
        raise ValueError(f"{path.name} is a note that macOS keeps beside a file, not a model. Use {path.name[2:]}")
    if not (name := index_name(path.name)):
        if not path.is_file():
            raise ValueError(f"{path} is not a regular file")
        has_config = path.name.startswith("diffusion_pytorch_model") and path.with_name(CONFIG).is_file()
        return ModelFiles(path.name, [path], config=path.with_name(CONFIG) if has_config else None)
    index, config = path.with_name(name), path.with_name(CONFIG)
    if not index.is_file():
        raise FileNotFoundError(f"a sharded model needs its index, {name}, in {path.parent}")
    shards = [path.with_name(shard) for shard in shard_names(index)]
    if path != index and path not in shards:
        raise ValueError(f"{path.name} is not among the shards that {name} lists")
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise FileNotFoundError(f"{path.parent} lacks the shards {', '.join(missing)}")
    return ModelFiles(f"{path.absolute().parent.name}/{name}", shards, index, config if config.is_file() else None)
