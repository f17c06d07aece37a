"""Each way in which a model will not run as its file might lead one to expect."""

from collections.abc import Callable, Sequence

from ..formats.precision import Precision
from ..log import some
from .checkpoint import Checkpoint
from .layer_reader import Sources


def file_notices(
    checkpoint: Checkpoint, sources: Sources, is_ours: Callable[[str], bool], precision: Precision
) -> list[str]:
    shapes = {layer: shape for stored in sources.values() for layer, shape in stored.items()}
    unread = checkpoint.unread_keys(shapes)
    notices = [f"QuickDiT ignores these tensors of {checkpoint.name}: {some(unread)}"] if unread else []
    return notices + format_notices(checkpoint, list(filter(is_ours, shapes)), precision)


def format_notices(checkpoint: Checkpoint, layers: Sequence[str], precision: Precision) -> list[str]:
    """For the `layers` that will run in `precision`."""
    options, notices = {layer: checkpoint.options(layer) for layer in layers}, list[str]()
    if not precision.QUANTIZES or not any(options.values()):
        return notices
    file, name = checkpoint.name, precision.NAME
    if decoded := [layer for layer in layers if options[layer] and not checkpoint.holds(layer, precision)]:
        formats = ", ".join(sorted({options[layer]["format"] for layer in decoded}))
        owns = sorted(own.NAME for own in set(map(checkpoint.own_precision, decoded)) if own)
        cause = f"which precision {some(owns)} reads" if owns else "which QuickDiT has no kernel for"
        notices.append(
            f"{file} is stored as {formats}, {cause}. QuickDiT converts it to {name} as it loads. That takes as much "
            f"memory as any {name} model, and the quality is at best the file's."
        )
    if spared := [layer for layer, o in options.items() if not o or o.get("full_precision_matrix_mult")]:
        notices.append(f"QuickDiT runs these layers as {name}, though {file} keeps them unquantized: {some(spared)}")
    return notices
