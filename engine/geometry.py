"""How many tokens a picture or a clip is, as ComfyUI's nodes for empty latents and its models' patches make it."""

import math
from typing import NamedTuple


class Frames(NamedTuple):
    """A clip has `first` frames and then any number of groups. The VAE gives each so many latent frames."""

    group: int
    first: int = 1
    group_latents: int = 1
    first_latents: int = 1
    rounds_up: bool = False  # a length that ends inside a group

    def latents(self, frames: int) -> int:
        groups = (math.ceil if self.rounds_up else math.floor)(max(frames - self.first, 0) / self.group)
        return self.first_latents + groups * self.group_latents


class Geometry(NamedTuple):
    pixels: int = 8  # along a side, to one value of the latent
    patch: int = 2  # of those, to a token. The model pads a latent to whole patches
    frames: Frames | None = None  # of a video model

    def tokens(self, width: int, height: int, frames: int = 1) -> int:
        columns, rows = (math.ceil(side // self.pixels / self.patch) for side in (width, height))
        return columns * rows * (self.frames.latents(frames) if self.frames else 1)


class Variant(NamedTuple):
    """A model of a family that has another VAE, or none. The rows of its last layer tell it apart."""

    key: str
    rows: int
    geometry: Geometry
