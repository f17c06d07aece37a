"""Makes sure that QuickDiTPins is part of every job, runs first, and checks the files that the job really uses."""

from collections.abc import Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import execution
from server import PromptServer

from ...engine.hub.hashes import Stamp, stamp_of
from ...engine.log import logger, some
from .named_files import HUB_LOADER, LOADER, PINS_NODE, Prompt, named_files

_maybe_cached: dict[str, tuple[Path, Stamp]] = {}  # what each `folder/name` was when a job first named it


def _pins_nodes(prompt: Prompt) -> list[str]:
    return [node_id for node_id, node in prompt.items() if node.get("class_type") == PINS_NODE]


def _join_partial_run(request: dict[str, Any]) -> dict[str, Any]:
    if targets := request.get("partial_execution_targets"):
        request["partial_execution_targets"] = [*targets, *_pins_nodes(request.get("prompt", {}))]
    return request


def _forget_changed_files(executor: Any, prompt: Prompt) -> None:
    """ComfyUI keeps what a loader gave by the file's name, so a pin could pass while the job used the file before.

    Jobs with no pins fill that cache too, so their files are noted. Our own loaders notice a change themselves.
    """
    others = {node_id: node for node_id, node in prompt.items() if node["class_type"] not in (LOADER, HUB_LOADER)}
    files = {name: (path, stamp_of(path)) for name, path in named_files(others).here.items()}
    changed = [name for name, file in files.items() if _maybe_cached.setdefault(name, file) != file]
    if changed and _pins_nodes(prompt):
        logger.info("%s changed on disk, so QuickDiT Pins has ComfyUI load this workflow's files again", some(changed))
        executor.reset()
        _maybe_cached.clear()
        _maybe_cached.update(files)


def _not_valid_by_its_pins(validate: Any) -> Any:
    """ComfyUI takes a workflow if any output is valid, so a broken one would succeed, with its pins and no picture."""

    @wraps(validate)
    async def validate_prompt(prompt_id: str, prompt: Prompt, *args: Any, **kwargs: Any) -> Any:
        is_valid, _, outputs, node_errors, *_ = verdict = await validate(prompt_id, prompt, *args, **kwargs)
        if is_valid and node_errors and set(outputs) <= set(pins := _pins_nodes(prompt)):
            return await validate(prompt_id, {key: prompt[key] for key in prompt if key not in pins}, *args, **kwargs)
        return verdict

    return validate_prompt


def check_pins_first() -> None:
    execute = execution.PromptExecutor.execute_async

    @wraps(execute)
    async def execute_async(
        executor: Any,
        prompt: Prompt,
        prompt_id: str,
        extra_data: dict[str, Any] | None = None,
        execute_outputs: Sequence[str] = (),
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        try:
            _forget_changed_files(executor, prompt)
        except Exception:  # here it would end ComfyUI's only worker; the node meets the same error, and shows it
            logger.exception("QuickDiT could not tell which model files this workflow names")
        for node_id in (pins := _pins_nodes(prompt)):
            prompt[node_id].pop("is_changed", None)  # a saved picture's workflow has the fingerprint of its own job
        # ComfyUI takes the first output that is ready, and keeps them in a set, whose order is chance.
        outputs = sorted(execute_outputs, key=lambda node_id: node_id not in pins)
        return await execute(executor, prompt, prompt_id, extra_data or {}, outputs, *args, **kwargs)

    execution.PromptExecutor.execute_async = execute_async
    execution.validate_prompt = _not_valid_by_its_pins(execution.validate_prompt)
    PromptServer.instance.add_on_prompt_handler(_join_partial_run)
