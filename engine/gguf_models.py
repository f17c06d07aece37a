"""What a GGUF file is that holds none of our models. ComfyUI's own loader cannot take it over."""

import re

from .families import FAMILIES, kind_of
from .files.checkpoint import Checkpoint

_LLAMA_CPP_KEY = re.compile(r"(\w+\.)?blk\.\d+\.|token_embd\.")


def foreign_gguf(checkpoint: Checkpoint) -> ValueError:
    """By its keys, since the architecture that it states may be missing or borrowed."""
    kind = kind_of(checkpoint)
    if not kind and any(map(_LLAMA_CPP_KEY.match, checkpoint.entries)):
        kind = "a language model or a text encoder"
    if kind:  # without the advice, whose nodes read no GGUF
        return ValueError(f"{checkpoint.name} is a GGUF file of {kind.partition('. ')[0]}, not of a diffusion model")
    stated = checkpoint.metadata.get("general.architecture")
    return ValueError(
        f"{checkpoint.name} is a GGUF file of a model that QuickDiT does not know"
        f"{f' (it calls itself {stated[:40]!r})' if stated else ''}, and ComfyUI's own loader reads no GGUF. Use its "
        f"safetensors file, or the ComfyUI-GGUF plugin. QuickDiT knows {', '.join(x.name for x in FAMILIES)}"
    )
