"""How many blocks a model's file has, and whether that is all of them."""

import json
from contextlib import suppress

from .families import QWEN_IMAGE_21, family_of
from .files.checkpoint import HINT, Checkpoint
from .files.model_files import read_json
from .files.unwritten import IncompleteModel

_STACKS = ("transformer_blocks.", "blocks.")


def count_blocks(checkpoint: Checkpoint) -> int:
    """Of a model that has one stack of them, under either of the usual names."""
    keys = (key for key in checkpoint.entries if key.startswith(_STACKS) and not key.endswith(HINT))
    return len({key.split(".")[1] for key in keys})


def require_all_blocks(checkpoint: Checkpoint) -> None:
    """No shape shows that the last blocks are missing."""
    if (family := family_of(checkpoint)) is None:
        return
    stated, found = None, count_blocks(checkpoint)
    if checkpoint.files.config:
        stated = read_json(checkpoint.files.config).get("num_layers")
    if family is not QWEN_IMAGE_21:  # ComfyUI builds it as its header says, and leaves missing blocks unfilled
        with suppress(ValueError, LookupError, TypeError):
            stated = json.loads(checkpoint.metadata["config"])["transformer"]["num_layers"]
    if isinstance(stated, int) and 0 < found < stated:
        raise IncompleteModel(
            f"{checkpoint.name} holds only {found} of the {stated} blocks that its config lists. Download it again. "
            "If you removed blocks on purpose, correct num_layers in the config"
        )
