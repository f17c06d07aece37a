"""Each way in which a model will not run as its file might lead one to expect."""

from collections.abc import Sequence

from ..log import some
from .checkpoint import Checkpoint


def unread_notices(checkpoint: Checkpoint, shapes: dict[str, tuple[int, ...]]) -> list[str]:
    unread = checkpoint.unread_keys(shapes)
    return [f"QuickDiT ignores these tensors of {checkpoint.name}: {some(unread)}"] if unread else []


def format_notices(checkpoint: Checkpoint, layers: Sequence[str], precision: str) -> list[str]:
    """For the `layers` that will run in `precision`."""
    options, notices = {layer: checkpoint.options(layer) for layer in layers}, list[str]()
    if precision == "exact" or not any(options.values()):
        return notices
    if decoded := [layer for layer in layers if options[layer] and not checkpoint.holds(layer, precision)]:
        names = ", ".join(sorted({options[layer]["format"] for layer in decoded}))
        if owns := sorted(filter(None, set(map(checkpoint.own_precision, decoded)))):
            action = f"QuickDiT decodes {checkpoint.name} from {names}, which is precision {some(owns)}, to {precision}"
        else:
            action = (
                f"QuickDiT has no kernel for {names} as {checkpoint.name} has it, so it decodes that to {precision}"
            )
        notices.append(f"{action}. That takes {precision}'s memory, and keeps the file's own rounding errors")
    if spared := [layer for layer, o in options.items() if not o or o.get("full_precision_matrix_mult")]:
        notices.append(
            f"QuickDiT runs these as {precision}, though {checkpoint.name} keeps them in float: {some(spared)}"
        )
    return notices
