"""Each way in which a model will not run as its file might lead one to expect."""

from ..files.checkpoint import Checkpoint
from ..files.formats import is_kernel_format
from ..log import some
from .config import Config, is_block_linear


def file_notices(checkpoint: Checkpoint, config: Config, precision: str) -> list[str]:
    shapes, notices = config.layer_shapes(), []
    if unread := checkpoint.unread_keys(shapes):
        notices.append(f"QuickDiT ignores these tensors of {checkpoint.name}: {some(unread)}")
    options = {layer: checkpoint.options(layer) for layer in shapes if is_block_linear(layer)}
    if precision != "int8" or not any(options.values()):
        return notices
    if decoded := sorted({o["format"] for o in options.values() if o and not is_kernel_format(o)}):
        names = ", ".join(decoded).replace("int8_tensorwise", "INT8 without ConvRot in groups of 256")
        notices.append(
            f"QuickDiT has no kernel for {names}, so it decodes {checkpoint.name} to int8. That takes int8's memory, "
            "and keeps the file's own rounding errors"
        )
    if spared := [layer for layer, o in options.items() if not o or o.get("full_precision_matrix_mult")]:
        notices.append(f"QuickDiT runs these as int8, though {checkpoint.name} keeps them in float: {some(spared)}")
    return notices
