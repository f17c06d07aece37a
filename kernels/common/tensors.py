"""Records whose tensors are counted and moved together."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

Same = TypeVar("Same", bound="Tensors")


@dataclass(frozen=True)
class Tensors:
    """A field may be a tensor, another such record, or anything else, which is left alone."""

    def __iter__(self) -> Iterator[Tensor]:
        for value in vars(self).values():
            if isinstance(value, Tensors):
                yield from value
            elif isinstance(value, Tensor):
                yield value

    def map(self: Same, change: Callable[[Tensor], Tensor]) -> Same:
        """In the order of iteration."""
        changed = {
            name: value.map(change) if isinstance(value, Tensors) else change(value)
            for name, value in vars(self).items()
            if isinstance(value, Tensors | Tensor)
        }
        return replace(self, **changed)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self)


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % 256


def placeholder_of(record: Same) -> Same:
    """Its shapes and dtypes, without data."""
    return record.map(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))


def packed_bytes(record: Tensors) -> int:
    return sum(_aligned(tensor.nbytes) for tensor in record)


def unpacked(placeholder: Same, buffer: Tensor) -> Same:
    """A record of views into uint8 `buffer`, which one copy can move."""
    sizes = [_aligned(tensor.nbytes) for tensor in placeholder]
    pieces = iter(buffer[: sum(sizes)].split(sizes))
    return placeholder.map(lambda tensor: next(pieces)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape))


def pack_into(buffer: Tensor, record: Tensors) -> None:
    for target, source in zip(unpacked(record, buffer), record, strict=True):
        target.copy_(source)
