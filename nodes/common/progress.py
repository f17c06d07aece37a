"""The running node's progress bar."""

import comfy.model_management
import comfy.utils

from ...engine.log import OnProgress


def progress_bar() -> OnProgress:
    """ComfyUI's own looks for Cancel only when the bar has moved far enough to be drawn."""
    bar = comfy.utils.ProgressBar(1)

    def report(done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if total:
            bar.update_absolute(done, total)

    return report
