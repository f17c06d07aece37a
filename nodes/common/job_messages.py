"""What each node of the running job has said. A node that ComfyUI answers from its cache says it again."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from comfy_execution.graph_utils import is_link
from server import PromptServer

from .named_files import Prompt

FACT, WARNING, ERROR = "fact", "warning", "error"


@dataclass
class Said:
    messages: dict[str, str] = field(default_factory=dict)  # each text's kind
    pin: str | None = None  # what the Pin button would store


@lru_cache(maxsize=1024)
def _said_by(_signature: bytes) -> Said:
    return Said()


def _ancestry(graph: Prompt, node_id: str, through: tuple[str, ...] = ("",)) -> dict[str, int]:
    """The node and all that it depends on, numbered from the nearest, by inputs whose names start with `through`."""
    places, waiting = {node_id: 0}, [node_id]
    for current in waiting:
        for name, value in sorted(graph[current].get("inputs", {}).items()):
            if name.startswith(through) and is_link(value) and value[0] in graph and value[0] not in places:
                places[value[0]] = len(places)
                waiting.append(value[0])
    return places


def _signature(graph: Prompt, node_id: str) -> bytes:
    """Free of ids, like the key of ComfyUI's cache: two workflows may share a result, and ids without sharing one."""
    places, parts = _ancestry(graph, node_id), []
    for node in (graph[name] for name in places):
        inputs = {name: (places.get(x[0]), x[1]) if is_link(x) else x for name, x in node.get("inputs", {}).items()}
        parts.append((node["class_type"], sorted(inputs.items())))
    return hashlib.sha256(ascii(parts).encode()).digest()


def _due_to_run(graph: Prompt, cached: list[str]) -> set[str]:
    """Not a loader that ComfyUI has dropped from its cache while it keeps all that was made from it."""
    sources = {key: [x[0] for x in node.get("inputs", {}).values() if is_link(x)] for key, node in graph.items()}
    due: set[str] = set()
    waiting = list(graph.keys() - {source for listed in sources.values() for source in listed})
    for node_id in waiting:
        if node_id not in due and node_id not in cached:
            due.add(node_id)
            waiting += sources.get(node_id, [])
    return due


_classes_that_spoke: set[str] = set()  # no other node's signature is worth computing


class Job:
    def __init__(self, prompt_id: str) -> None:
        running = {item[1]: item for item in PromptServer.instance.prompt_queue.get_current_queue_volatile()[0]}
        self.graph: Prompt = running[prompt_id][2] if prompt_id in running else {}
        extra: dict[str, Any] = running[prompt_id][3] if prompt_id in running else {}
        self.id, self.client, self.workflow = prompt_id, extra.get("client_id"), None
        with suppress(KeyError, TypeError):  # only the editor sends one
            self.workflow = extra["extra_pnginfo"]["workflow"]["id"]
        self.nodes: dict[str, Said] = {}

    def said_by(self, node_id: str) -> Said:
        if node_id not in self.nodes and node_id in self.graph:
            _classes_that_spoke.add(self.graph[node_id]["class_type"])
            self.nodes[node_id] = _said_by(_signature(self.graph, node_id))
        return self.nodes.setdefault(node_id, Said())

    def recall(self, cached: list[str]) -> None:
        """What a node said may no longer hold if it runs again."""
        due = _due_to_run(self.graph, cached)
        for node_id, node in self.graph.items():
            if node["class_type"] in _classes_that_spoke:
                said = self.said_by(node_id)
                if node_id in due:
                    said.messages, said.pin = {}, None

    def is_ours(self, node_id: str) -> bool:
        return self.graph.get(node_id, {}).get("class_type", "").startswith("QuickDiT")

    def shown_on(self, node_id: str) -> str | None:
        """The nearest of our nodes, on its model's way if any. On another's node, text would cover the neighbours."""
        candidates = [*_ancestry(self.graph, node_id, through=("model", "guider")), *_ancestry(self.graph, node_id)]
        return next(filter(self.is_ours, candidates), None)


_latest: list[Job] = []


def latest_job() -> Job | None:
    return _latest[0] if _latest else None


def start_job(prompt_id: str) -> Job:
    _latest[:] = [Job(prompt_id)]
    return _latest[0]


def job_of(prompt_id: str) -> Job:
    return _latest[0] if _latest and _latest[0].id == prompt_id else start_job(prompt_id)
