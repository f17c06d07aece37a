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
_FILLER, _EDITING = {"a", "an", "the", "it"}, {"to", "into", "make", "turn", "change"}
_JOINING = {"on", "with", "of", "and", "background"}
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
        ignored = ", ".join(self.ignored)
        return f"The demo model ignores what it cannot draw: {ignored}. It draws one shape, and knows {VOCABULARY}."


def _cannot_draw(before: str, word: str, after: str, has_colour: bool) -> str | None:
    """A shape in a background's colour, or the other way round."""
    if word in COLOURS and after not in SHAPES and (after == "background" or before in ("on", "background")):
        return f"{word} background"
    if word in BACKGROUNDS and after in SHAPES and before != "on":
        return f"{word} {after}"
    if word in BACKGROUNDS and before in SHAPES and after != "background" and not has_colour:
        return f"{word} {before}"
    return None


def parse(prompt: str) -> Request:
    """Of two words for one thing the later counts, as in "turn the circle into a square"."""
    words = [_SYNONYMS.get(word, word) for word in re.findall(r"\w+", prompt.casefold())]
    is_edit, words = not _EDITING.isdisjoint(words), [word for word in words if word not in _FILLER | _EDITING]
    found: list[str | None] = [None] * len(CHOICES)
    ignored = []
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        field = next((index for index, choices in enumerate(CHOICES) if word in choices), None)
        if impossible := _cannot_draw(before, word, after, has_colour=found[0] is not None):
            ignored.append(impossible)
        elif field is not None:
            if (earlier := found[field]) and earlier != word and not is_edit:
                ignored.append(earlier)
            found[field] = word
        elif word not in _JOINING:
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
