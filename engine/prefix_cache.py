"""Finds a prompt's prefix again by the prompt's content, never by its shape or address."""

from dataclasses import dataclass, replace

from .qwen_image21.denoiser import Denoiser, OnBlock, RowPrefix
from .qwen_image21.inputs import Prompt


@dataclass
class _Entry:
    prompt: Prompt
    prefix: RowPrefix
    used: bool = True


class PrefixCache:
    def __init__(self, denoiser: Denoiser) -> None:
        self._denoiser = denoiser
        self._entries: list[_Entry] = []

    def prefix_for(self, prompt: Prompt, on_block: OnBlock) -> RowPrefix:
        for entry in self._entries:
            if entry.prompt.equals(prompt):
                entry.used = True
                return entry.prefix
        prefix = self._denoiser.prefill(prompt, on_block)
        # Copied, since the caller may overwrite its tensors.
        references = tuple(reference.clone() for reference in prompt.references)
        kept = replace(prompt, context=prompt.context.clone(), mask=prompt.mask.clone(), references=references)
        self._entries.append(_Entry(kept, prefix))
        return prefix

    def drop_unused(self) -> None:
        """Forgets what was not asked for since the last call, so prompts that change on every step do not pile up."""
        self._entries = [replace(entry, used=False) for entry in self._entries if entry.used]

    def clear(self) -> None:
        self._entries = []
