"""Which model files a workflow names. It looks in ComfyUI's model folders and nowhere else.

No node says which of its inputs are files, so every text in the workflow is tried as a name.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import folder_paths
from comfy_execution.graph_utils import is_link

from nodes import NODE_CLASS_MAPPINGS

from ...engine.files.model_files import find_files
from ...engine.hub.catalog import Download
from ...engine.hub.pin_list import plain_name
from ...engine.hub.source import from_catalog, from_fields
from .model_folders import find_model, place_of

Prompt = dict[str, dict[str, Any]]  # the API format, in which the editor has already unpacked its subgraphs
PINS_NODE, LOADER, HUB_LOADER = "QuickDiTPins", "QuickDiTLoader", "QuickDiTHubLoader"
NO_MODELS = ("custom_nodes", "datasets")  # ComfyUI lists them among its model folders
SUFFIXES = (*folder_paths.supported_pt_extensions, ".gguf", ".onnx", ".patch")
LONGEST_NAME = 500
_PICK_A_DOWNLOAD = ("model", "repo", "file", "revision")
# What a prompt's text may name, with or without the suffix. The second is a plugin's, but widespread.
_IN_PROMPTS = {"embeddings": re.compile(r"embedding:([^\s,:()]+)"), "loras": re.compile(r"<lora:([^:<>\n]+)")}


@dataclass
class NamedFiles:
    here: dict[str, Path] = field(default_factory=dict)  # by `folder/name`
    absent: set[str] = field(default_factory=set)  # as the workflow spells them
    downloads: list[Download] = field(default_factory=list)  # that a Hub Loader has yet to make
    computed: list[str] = field(default_factory=list)  # inputs whose file is chosen only when the job runs


def _model_folders() -> list[str]:
    return [folder for folder in folder_paths.folder_names_and_paths if folder not in NO_MODELS]


def _texts(value: Any) -> Iterator[str]:
    """Nested too, as loaders of many LoRAs hold theirs."""
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), str):
            yield value
        elif isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value


def _is_file_name(text: str) -> bool:
    return len(text) <= LONGEST_NAME and "\n" not in text and text.lower().endswith(SUFFIXES)


def _places(name: str, folders: list[str]) -> dict[Path, str]:
    """Path -> `folder/name`. Where a plugin gave a folder a second name, ComfyUI's own comes first, and stays."""
    found: dict[Path, str] = {}
    for folder in folders:
        with suppress(ValueError):  # a null byte or, on Windows, a name on another drive
            # Most folders lack it, and ComfyUI's own lookup takes several times as long to say so.
            is_there = any(os.access(f"{root}/{name}", os.F_OK) for root in folder_paths.get_folder_paths(folder))
            if is_there and (path := folder_paths.get_full_path(folder, name)):
                found.setdefault(Path(path), f"{folder}/{name}")
    return found


def _folders_listed_by(kind: str) -> list[str]:
    """ComfyUI's cache of listings records which ones a node asks for."""
    with folder_paths.cache_helper as listings, suppress(Exception):  # a broken node is ComfyUI's to report
        NODE_CLASS_MAPPINGS[kind].INPUT_TYPES()
        return [folder for folder in _model_folders() if folder in listings.cache]
    return []


def _files_called(name: str, kind: str) -> dict[Path, str]:
    """Of namesakes in several folders, those that this kind of node offers; all of them if that is unknown."""
    found = _places(name, folders := _model_folders())
    if len(found) > 1 and (offered := _places(name, _folders_listed_by(kind))):
        return {path: found[path] for path in offered}
    folder, _, below = name.partition("/")
    return found or (_places(below, [folder]) if folder in folders else {})


def _files_meant_by(text: str) -> Iterator[tuple[str, str]]:
    """(folder, name) of what ComfyUI finds by a part of its name."""
    for folder, pattern in _IN_PROMPTS.items():
        if endings := tuple({f"/{plain_name(x)}{end}" for x in pattern.findall(text) for end in ("", *SUFFIXES)}):
            listed = map(plain_name, folder_paths.get_filename_list(folder))
            yield from ((folder, name) for name in listed if f"/{name}".endswith(endings))
    if re.fullmatch(r"tae\w+", text):  # Load VAE's name for an encoder and a decoder
        halves = (f"{text}_encoder.", f"{text}_decoder.")
        yield from (("vae_approx", x) for x in folder_paths.get_filename_list("vae_approx") if x.startswith(halves))


def _add_any_node(named: NamedFiles, node: dict[str, Any]) -> None:
    for text in map(str.strip, _texts(node["inputs"])):
        found = {path: name for folder, x in _files_meant_by(text) for path, name in _places(x, [folder]).items()}
        if not found and _is_file_name(text) and not (found := _files_called(plain_name(text), node["class_type"])):
            named.absent.add(plain_name(text))
        named.here |= {name: path for path, name in found.items()}


def _name_of(path: Path) -> str:
    roots = ((folder, root) for folder in _model_folders() for root in folder_paths.get_folder_paths(folder))
    names = [f"{folder}/{path.relative_to(root).as_posix()}" for folder, root in roots if path.is_relative_to(root)]
    return min(names, key=lambda name: name.count("/"))  # one model folder may lie within another


def _add_our_loader(named: NamedFiles, kind: str, inputs: dict[str, str]) -> None:
    """With every file of a sharded model. What is wrong with its inputs or its files, the loader will say."""
    download = None
    try:
        if kind == HUB_LOADER:
            fields = [inputs[key] for key in ("repo", "file", "revision", "sha256")]
            download = from_fields(*fields) if inputs["model"] == "custom" else from_catalog(inputs["model"])
        path = place_of(download.target) if download else find_model(inputs["unet_name"])
        named.here |= {_name_of(file): file for file in find_files(path).paths}
    except (OSError, ValueError, KeyError):
        if download:
            named.downloads.append(download)
        elif "unet_name" in inputs:
            named.absent.add(plain_name(inputs["unet_name"]))


def _followed(prompt: Prompt, value: Any) -> Any:
    """A link from a primitive is as good as its value."""
    source = prompt.get(value[0], {}) if is_link(value) else {}
    return source["inputs"].get("value", value) if source.get("class_type", "").startswith("Primitive") else value


def _computed_inputs(prompt: Prompt, node: dict[str, Any]) -> Iterator[str]:
    """Not those whose source spells a file out, as a switch does: that one is found there."""
    kind = node["class_type"]
    for key, value in node["inputs"].items():
        picks_download = kind == HUB_LOADER and key in _PICK_A_DOWNLOAD
        if is_link(_followed(prompt, value)) and (picks_download or re.search(r"name_?\d*$", key)):
            is_spelled = any(map(_is_file_name, _texts(prompt.get(value[0], {}).get("inputs"))))
            if picks_download or (not is_spelled and _folders_listed_by(kind)):
                yield key


def file_inputs(node: dict[str, Any]) -> dict[str, str]:
    """Those of a node's inputs that spell out which file it loads."""
    ours = ("unet_name", *_PICK_A_DOWNLOAD) if node["class_type"] in (LOADER, HUB_LOADER) else ()
    texts = {key: value for key, value in node.get("inputs", {}).items() if isinstance(value, str)}
    return {key: text for key, text in texts.items() if key in ours or _is_file_name(text)}


def named_files(prompt: Prompt) -> NamedFiles:
    named = NamedFiles()
    for node_id, node in prompt.items():
        if (kind := node["class_type"]) in (LOADER, HUB_LOADER):
            values = {key: _followed(prompt, value) for key, value in node["inputs"].items()}
            _add_our_loader(named, kind, {key: value for key, value in values.items() if isinstance(value, str)})
        elif kind != PINS_NODE:
            _add_any_node(named, node)
        named.computed += [f"{key} of {kind} (node {node_id})" for key in _computed_inputs(prompt, node)]
    return named
