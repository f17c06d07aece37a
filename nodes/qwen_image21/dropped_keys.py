"""ComfyUI only logs the keys of a LoRA that name no layer, before it hands the rest to a model. This notes them."""

import logging

from comfy_execution.utils import get_executing_context

_NOT_LOADED = "lora key not loaded: "


class _DroppedKeys(logging.Filter):
    _run: object = None
    _keys: tuple[str, ...] = ()

    def filter(self, record: logging.LogRecord) -> bool:
        if isinstance(record.msg, str) and record.msg.startswith(_NOT_LOADED):
            self._keys = (*self.take(), record.getMessage().removeprefix(_NOT_LOADED))
        return True

    def take(self) -> tuple[str, ...]:
        """Those of the node that is running."""
        keys = self._keys if self._run == get_executing_context() else ()
        self._run, self._keys = get_executing_context(), ()
        return keys


dropped_keys = _DroppedKeys()
logging.getLogger().addFilter(dropped_keys)
