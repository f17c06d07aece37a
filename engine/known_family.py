"""For the commands that cannot hand a file to ComfyUI: which model it holds, or why it holds none of ours."""

from .blocks import require_all_blocks
from .families import FAMILIES, Family, family_of, kind_of, sealed_kind_of
from .files.checkpoint import Checkpoint
from .gguf_models import foreign_gguf


def known_family(checkpoint: Checkpoint) -> Family:
    if (family := family_of(checkpoint)) and not sealed_kind_of(checkpoint):
        require_all_blocks(checkpoint)
        return family
    if checkpoint.is_gguf:
        raise foreign_gguf(checkpoint)
    if kind := kind_of(checkpoint):
        raise ValueError(f"{checkpoint.name} is not a diffusion model that QuickDiT reads, but {kind}")
    raise ValueError(
        f"{checkpoint.name} is not a model of a family that QuickDiT knows, with ComfyUI's names for its layers. "
        f"The families are {', '.join(family.name for family in FAMILIES)}."
    )


def second_copies(checkpoint: Checkpoint, family: Family) -> set[str]:
    """The keys of averaged (EMA) weights and the like, which no loader runs."""
    anchor, own = family.keys[0], [key.removeprefix(checkpoint.prefix) for _, key in checkpoint.places.values()]
    keys = {checkpoint.prefix + name for name in own} | checkpoint.other_parts.keys()
    prefixes = {key.removesuffix(anchor) for key in keys if f".{key}".endswith(f".{anchor}")} - {checkpoint.prefix}
    return keys & {prefix + name for prefix in prefixes for name in own}
