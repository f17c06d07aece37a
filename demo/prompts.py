"""The demo's text encoder: a prompt becomes three tokens, for colour, shape and background."""

import re
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

COLOURS = ("red", "green", "blue", "yellow", "orange", "purple")
SHAPES = ("circle", "square", "triangle", "cross")
BACKGROUNDS = ("white", "black", "grey", "transparent")
CHOICES = (COLOURS, SHAPES, BACKGROUNDS)
CONTEXT_DIM = 32
_TOKENS_PER_FIELD = 8

_SYNONYMS = {"gray": "grey", "violet": "purple", "disc": "circle", "ball": "circle", "box": "square", "plus": "cross"}
_FILLER = {"a", "an", "the", "it", "on", "with", "of", "to", "into", "and", "make", "turn", "change", "background"}
VOCABULARY = f"colours: {', '.join(COLOURS)}; shapes: {', '.join(SHAPES)}; backgrounds: {', '.join(BACKGROUNDS)}"


class Request(NamedTuple):
    """What is not asked for is the model's choice, or stays as in the reference picture."""

    colour: str | None
    shape: str | None
    background: str | None
    ignored: tuple[str, ...]

    @property
    def notice(self) -> str | None:
        if not self.ignored:
            return None
        return f"The demo model ignores: {', '.join(self.ignored)}. It knows {VOCABULARY}."


def parse(prompt: str) -> Request:
    """Of two words for one thing the later counts, as in "turn the circle into a square"."""
    words = [_SYNONYMS.get(word, word) for word in re.findall(r"\w+", prompt.casefold())]
    found: list[str | None] = [None] * len(CHOICES)
    ignored = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        field = next((index for index, choices in enumerate(CHOICES) if word in choices), None)
        if word in COLOURS and following == "background":
            ignored.append(f"{word} background")
        elif field is not None:
            found[field] = word
        elif word not in _FILLER:
            ignored.append(word)
    return Request(found[0], found[1], found[2], tuple(dict.fromkeys(ignored)))


def embed(choices: Tensor) -> Tensor:
    """[B, 3] indices into CHOICES, or -1 for no wish -> context [B, 3, CONTEXT_DIM]."""
    tokens = choices + 1 + _TOKENS_PER_FIELD * torch.arange(len(CHOICES), device=choices.device)
    return F.one_hot(tokens, CONTEXT_DIM).float()


def encode(request: Request) -> Tensor:
    """-> context [1, 3, CONTEXT_DIM]."""
    wishes = zip(request[:3], CHOICES, strict=True)
    return embed(torch.tensor([[choices.index(word) if word else -1 for word, choices in wishes]]))
