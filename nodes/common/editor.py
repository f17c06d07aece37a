"""Sends a job's messages to the editor: whole to our extension in `web/js`, and as a node's text to other clients."""

import weakref
from functools import wraps
from typing import Any

import execution
from aiohttp import web
from server import PromptServer

from ...engine.log import logger
from .job_messages import ERROR, FACT, Job, job_of, latest_job, start_job
from .named_files import PINS_NODE, file_inputs

EVENT, ROUTE = "quickdit.messages", "/quickdit/listen"
_listening: weakref.WeakSet[web.WebSocketResponse] = weakref.WeakSet()


def _files_of(job: Job, node_id: str) -> dict[str, dict[str, str]]:
    """The inputs, by node, whose files this node's text is about. It is out of date once the user picks another."""
    about = job.graph if job.graph[node_id]["class_type"] == PINS_NODE else [node_id]
    return {other: inputs for other in about if (inputs := file_inputs(job.graph[other]))}


def send_state(job: Job) -> None:
    """All of it each time, so that the extension never has to work out what is out of date."""
    server = PromptServer.instance
    if isinstance(job.client, str) and server.sockets.get(job.client) in _listening:
        nodes = [
            {
                "id": node_id,
                "shownOn": job.shown_on(node_id),
                "messages": [{"text": text, "kind": kind} for text, kind in list(said.messages.items())],
                "pin": said.pin,
                "inputs": job.graph[node_id].get("inputs") if job.is_ours(node_id) else {},
                "files": _files_of(job, node_id),
            }
            for node_id, said in list(job.nodes.items())
            if node_id in job.graph and (said.messages or said.pin)
        ]
        server.send_sync(EVENT, {"job": job.id, "workflow": job.workflow, "nodes": nodes}, job.client)


def send_text(job: Job, node_id: str) -> None:
    server = PromptServer.instance
    if text := "\n\n".join(job.said_by(node_id).messages):
        for client, socket in list(server.sockets.items()):
            if socket not in _listening:
                server.send_progress_text(text, node_id, client)


async def _listen(request: web.Request) -> web.Response:
    client = request.query.get("clientId")
    if (socket := PromptServer.instance.sockets.get(client)) is None:
        raise web.HTTPNotFound
    _listening.add(socket)
    if (job := latest_job()) and job.client == client:  # the page was reloaded
        send_state(job)
    return web.Response()


def _follow(event: str, data: dict[str, Any]) -> None:
    if event == "execution_cached":  # sent at every job's start
        (job := start_job(data["prompt_id"])).recall(data["nodes"])
        send_state(job)
    elif event in ("execution_error", "execution_interrupted"):
        job, node_id = job_of(data["prompt_id"]), data["node_id"]
        if job.is_ours(node_id):
            text, kind = data.get("exception_message", "").strip(), ERROR if event == "execution_error" else FACT
            job.said_by(node_id).messages[text or "The job stopped at this node."] = kind
            send_state(job)


def serve_the_editor() -> None:
    """ComfyUI tells a plugin neither that a job starts nor which nodes are cached, so this listens to its executor."""
    add_message = execution.PromptExecutor.add_message

    @wraps(add_message)
    def add_and_follow(executor: Any, event: str, data: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        result = add_message(executor, event, data, *args, **kwargs)
        try:
            _follow(event, data)
        except Exception:  # outside a node, it would end the thread that runs ComfyUI's queue
            logger.exception("QuickDiT could not update its messages in the editor, so they may be out of date.")
        return result

    execution.PromptExecutor.add_message = add_and_follow
    PromptServer.instance.routes.post(ROUTE)(_listen)
