"""Checks what a caller passes, and splits a batch into rows that each run alone."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .config import Config
from .layout import Segment, Size, lay_out

MAX_REFERENCES, MAX_BATCH = 16, 1024
# A token is 16 x 16 pixels.
MAX_TOKENS = {"text": 16_384, "picture": 131_072, "references": 524_288}


@dataclass(frozen=True, eq=False)
class Prompt:
    """Everything that one batch row's prefix depends on."""

    context: Tensor  # [T, C]
    mask: Tensor  # bool [T], on the CPU
    references: tuple[Tensor, ...]  # each [channels, h, w]
    slots: tuple[int, ...]
    target: Size
    shifts: bool = True  # a reference of the other parity, as ComfyUI does

    @cached_property
    def tokens(self) -> int:
        """Of its prefix."""
        return int(self.mask.sum()) + sum(reference.shape[1:].numel() for reference in self.references)

    def content(self) -> tuple[object, Tensor]:
        """What tells its prefix from any other: a signature, and a copy of its tensors' bytes, on their device.

        Of the target's size only the parity counts, and only for references.
        """
        tensors, parity = (self.context, *self.references), [side % 2 for side in self.target if self.references]
        signature = self.slots, parity, self.shifts, self.mask.numpy().tobytes(), [(x.shape, x.dtype) for x in tensors]
        flat = [x.detach().to(self.context.device).reshape(-1).contiguous() for x in tensors]
        return signature, torch.cat([x.view(torch.uint8) for x in flat if len(x)] or [self.mask[:0].byte()])

    def lay_out(self) -> tuple[list[Segment], Tensor]:
        sizes = [(reference.shape[1], reference.shape[2]) for reference in self.references]
        return lay_out(self.mask, sizes, self.slots, self.target, self.shifts)


def check_batch(batch: int) -> None:
    if batch > MAX_BATCH:
        raise ValueError(f"The batch has {batch:,} pictures, and the limit is {MAX_BATCH:,}. Lower the batch size.")


def check_limits(text: int, target: Sequence[int], references: Sequence[Tensor]) -> None:
    """It looks at shapes only."""
    if len(references) > MAX_REFERENCES:
        raise ValueError(f"There are {len(references)} references, and the model takes at most {MAX_REFERENCES}.")
    counts = text, math.prod(target), sum(reference.shape[2:].numel() for reference in references)
    for (name, limit), count in zip(MAX_TOKENS.items(), counts, strict=True):
        if count > limit:
            unit = "" if name == "text" else " of 16 x 16 pixels"
            raise ValueError(f"There are {count:,} tokens{unit} in the {name}, and the limit is {limit:,}. Use fewer.")


def check_shape(name: str, tensor: object, expected: Sequence[int | str], hint: str = "") -> None:
    """A name in `expected` stands for any size."""
    wanted = f"[{', '.join(map(str, expected))}]"
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor {wanted}, not {type(tensor).__name__}")
    sizes = zip(expected, tensor.shape, strict=False)
    if tensor.ndim != len(expected) or any(isinstance(want, int) and want != have for want, have in sizes):
        raise ValueError(f"{name} must have shape {wanted}, but has {list(tensor.shape)}{hint}")


def _integers(name: str, values: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(operator.index(value) for value in values)
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, not {values!r}") from None


def _checked_slots(given: Sequence[int], references: int, text_length: int) -> tuple[int, ...]:
    slots = _integers("slots", given)
    if len(slots) > references:
        raise ValueError(f"there are {len(slots)} slots for {references} references")
    for index, slot in enumerate(slots):
        if not 0 <= slot <= text_length:
            raise ValueError(f"slots[{index}] is {slot}, outside the text's 0 to {text_length}")
        if index and slot < slots[index - 1]:
            raise ValueError(f"slots must not decrease, but slots[{index}] is {slot} after {slots[index - 1]}")
    return slots + (text_length,) * (references - len(slots))


def split_prompts(
    config: Config,
    context: Tensor,
    target: Sequence[int],
    references: Sequence[Tensor],
    slots: Sequence[int],
    mask: Tensor | None,
) -> list[Prompt]:
    check_shape("context", context, ["B", "T", config.context_dim], ". Is it from this model's text encoder?")
    batch, text_length = context.shape[:2]
    if not batch:
        raise ValueError("context has an empty batch")
    size = _integers("target", target)
    if len(size) != 2 or min(size) < 1:
        raise ValueError(f"target must be the latent's (h, w), each at least 1, not {size}")
    for index, reference in enumerate(references):
        name = f"references[{index}]"
        check_shape(name, reference, ["B", config.channels, "h", "w"], ". Is it from this model's VAE?")
        if len(reference) not in (1, batch) or not reference.numel():
            raise ValueError(f"{name} must be a batch of 1 or {batch} pictures, but has shape {list(reference.shape)}")
    check_limits(text_length, size, references)
    all_slots = _checked_slots(slots, len(references), text_length)
    if mask is None:
        mask = torch.ones(batch, text_length, dtype=torch.bool, device="cpu")
    check_shape("mask", mask, [batch, text_length])
    mask = mask.cpu()
    if not ((mask == 0) | (mask == 1)).all():
        raise ValueError("mask must be true (or 1) where a token counts and false (or 0) elsewhere, not additive")
    return [
        Prompt(
            context[row], mask[row].bool(), tuple(r[row % len(r)] for r in references), all_slots, (size[0], size[1])
        )
        for row in range(batch)
    ]


def split_sigmas(sigma: Tensor | float, batch: int) -> Tensor:
    sigmas = sigma.float() if isinstance(sigma, Tensor) else torch.tensor(sigma, dtype=torch.float32, device="cpu")
    if sigmas.shape in ((), (1,)):
        sigmas = sigmas.expand(batch)
    check_shape("sigma", sigmas, [batch])
    if not all(0 <= value <= 1 for value in sigmas.tolist()):
        raise ValueError(f"sigma must be between 0 and 1, but is {sigmas.tolist()}")
    return sigmas
