"""The header of a GGUF file, within limits.

Not the package's reader: it has none, so that 49 bytes can keep it looping, and it maps the file. Checking a header
for it would mean walking all of it, which is all that reading it takes.
"""

import struct
from typing import Any, BinaryIO, NamedTuple

from .tensor_file import LARGEST_HEADER

VERSIONS = (2, 3)
MOST_ENTRIES = 1 << 16  # of tensors, and of metadata. A 22B video model has under 5,000 tensors
MOST_DIMENSIONS = 8
ALIGNMENT = 32  # unless the file states another
_NUMBERS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))  # by GGUF's number of the type
_STRING, _ARRAY = 8, 9


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    type: int
    offset: int  # in the file


class Header(NamedTuple):
    values: dict[str, Any]  # None for an array that is too long to be a shape
    tensors: dict[str, StoredTensor]


def damaged(name: str, problem: str) -> ValueError:
    return ValueError(f"{name} is a GGUF file with a damaged header ({problem}). Download it again")


class _Reader:
    def __init__(self, file: BinaryIO, name: str, size: int) -> None:
        self._file, self._name, self._size = file, name, size
        self.position = file.seek(0)

    def require(self, nbytes: int) -> None:
        if self.position + nbytes > LARGEST_HEADER:
            raise ValueError(
                f"{self._name} is a GGUF file whose header passes the limit of {LARGEST_HEADER:,} bytes. "
                "It is damaged, or a language model"
            )
        if self.position + nbytes > self._size:
            raise ValueError(
                f"{self._name} is a GGUF file that is cut short, at {self._size:,} bytes. Download it again"
            )

    def take(self, nbytes: int) -> bytes:
        self.require(nbytes)
        self.position += nbytes
        return self._file.read(nbytes)

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self, code: str, what: str, limit: int) -> int:
        if (count := self.number(code)) > limit:
            raise damaged(self._name, f"it lists {count:,} {what}, and the limit is {limit:,}")
        return count

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self) -> Any:
        kind, count = self.number("I"), None
        if kind == _ARRAY:
            kind, count = self.number("I"), self.number("Q")
        if kind != _STRING and kind not in _NUMBERS:
            raise damaged(self._name, "its metadata has an unknown type")
        if count is None:
            return self.text() if kind == _STRING else self.number(_NUMBERS[kind])
        if kind == _STRING:
            self.require(8 * count)
            for _ in range(count):
                self.text()
        elif count > MOST_DIMENSIONS:
            self.take(count * struct.calcsize(_NUMBERS[kind]))
        else:
            return self.numbers(_NUMBERS[kind], count)
        return None

    def tensor(self) -> StoredTensor:
        shape = self.numbers("Q", self.count("I", "dimensions of a tensor", MOST_DIMENSIONS))
        return StoredTensor(shape[::-1], self.number("I"), self.number("Q"))


def read_header(file: BinaryIO, name: str, size: int) -> Header:
    reader = _Reader(file, name, size)
    version = reader.take(8)[4:]
    if int.from_bytes(version, "big") in (1, *VERSIONS):
        raise ValueError(f"{name} is a big-endian GGUF file, made for another kind of computer. Use the ordinary one")
    if (number := int.from_bytes(version, "little")) not in VERSIONS:
        raise ValueError(
            f"{name} is a GGUF file of version {number}. QuickDiT reads versions 2 and 3: use another file"
        )
    tensor_count, value_count = (reader.count("Q", what, MOST_ENTRIES) for what in ("tensors", "metadata entries"))
    if not tensor_count:
        raise ValueError(f"{name} is a GGUF file that holds no tensors. Download it again, or use another file")
    values = {reader.text(): reader.value() for _ in range(value_count)}
    tensors = {reader.text(): reader.tensor() for _ in range(tensor_count)}
    if len(tensors) != tensor_count:
        raise damaged(name, "two tensors have one name")
    if type(alignment := values.get("general.alignment", ALIGNMENT)) is not int or alignment < 1:
        raise damaged(name, "its alignment is impossible")
    start = reader.position + -reader.position % alignment
    return Header(values, {key: tensor._replace(offset=start + tensor.offset) for key, tensor in tensors.items()})
