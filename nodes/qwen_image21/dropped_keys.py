"""ComfyUI only logs the keys of a LoRA that name no layer, before it hands the rest to a model. This notes them."""

import logging

from ..common.messages import OfOneNode

_NOT_LOADED = "lora key not loaded: "
_dropped = OfOneNode()


def _note(record: logging.LogRecord) -> bool:
    if isinstance(record.msg, str) and record.msg.startswith(_NOT_LOADED):
        _dropped.current()[record.getMessage().removeprefix(_NOT_LOADED)] = ""
    return True


def take_dropped_keys() -> list[str]:
    """Those of the node that is running."""
    keys = list(_dropped.current())
    _dropped.clear()
    return keys


logging.getLogger().addFilter(_note)
