"""How many blocks a model's file has."""

from .files.checkpoint import HINT, Checkpoint


def count_blocks(checkpoint: Checkpoint) -> int:
    keys = (key for key in checkpoint.entries if key.startswith("transformer_blocks.") and not key.endswith(HINT))
    return len({key.split(".")[1] for key in keys})
