"""One safetensors file, read a tensor at a time and never mapped into memory."""

import json
import math
import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .threads import in_threads

CPU = torch.device("cpu")
SUFFIXES = (".safetensors", ".sft")
LARGEST_HEADER = 16 << 20  # a real model's is under 2 MB
THREADS = 4  # they copy from the page cache twice as fast as one; more gain nothing
PIECE_BYTES = 4 << 20  # what each reads at a time
TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.uint8,  # a bare exponent, which older torch has no type for
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_ANY_TYPE = re.compile(r"BOOL|(?:B?F|[CIU])(?P<bits>\d\d?)(?:_\w+)?")  # a file may also hold those that we never read
MOST_DIMENSIONS = 64


class Entry(NamedTuple):
    type: str  # as the header spells it
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        known = _ANY_TYPE.fullmatch(self.type)
        return math.prod(self.shape) * int((known and known["bits"]) or 8) // 8


def _other_kind(start: bytes) -> str | None:
    """What a file is that does not begin as safetensors does."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start:
        return "is empty. Download it again"
    if not any(start):
        return "starts with only zeros, so its download or copy did not finish. Let it finish, or download it again"
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return None
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself"
    if text.startswith(b"<"):
        return "is an HTML page, not the model. Download it again through the page's download button"
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return "is a pickle or a zip archive. QuickDiT opens only safetensors and GGUF, since a pickle can run code"
    return "is not a safetensors file or a GGUF file"


def _data_bytes(header: dict) -> int:
    """Raises unless the tensors lie end to end, each as long as its shape says.

    Not the library's check: before 0.8 it maps the file, for which Windows reserves the file's size, and the oldest
    that ComfyUI allows does not know MXFP8's scales.
    """
    metadata, end = header.get("__metadata__"), 0
    if metadata is not None and not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not text")
    for key in sorted(header.keys() - {"__metadata__"}, key=lambda key: header[key]["data_offsets"]):
        kind, shape, (start, stop) = (header[key][field] for field in ("dtype", "shape", "data_offsets"))
        is_shape = isinstance(shape, list) and len(shape) <= MOST_DIMENSIONS
        are_sizes = is_shape and all(type(number) is int and 0 <= number < 2**63 for number in (start, stop, *shape))
        if not are_sizes or not (known := _ANY_TYPE.fullmatch(kind)):
            raise ValueError(f"{key} has an impossible type, shape or place")
        if start != end or 8 * (stop - start) != math.prod(shape) * int(known["bits"] or 8):
            raise ValueError(f"the bytes of {key} do not fit its shape or its neighbours")
        end = stop
    return end


def _read_at(file: BufferedReader, offset: int, piece: memoryview) -> int:
    file.seek(offset)
    return file.readinto(piece)


class TensorFile:
    """Opening checks the whole header, and so refuses a bad file before anything is allocated for it."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.name = name or path.name
        self._staging: Tensor | None = None
        with ExitStack() as stack:
            # A handle for each thread, since Windows has no `os.pread`.
            self._files = [stack.enter_context(path.open("rb")) for _ in range(THREADS)]
            self._file = self._files[0]
            self._read_header(path.stat().st_size)
            self._opened = stack.pop_all()
        self.end = max((span.stop for span in self.spans.values()), default=self._file.tell())  # of the last tensor

    def _read_header(self, size: int) -> None:
        header = self._checked_header(size)
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self.entries = {key: Entry(entry["dtype"], tuple(entry["shape"])) for key, entry in header.items()}
        start = self._file.tell()
        self.spans = {key: range(*(start + at for at in entry["data_offsets"])) for key, entry in header.items()}

    def require_usable(self) -> None:
        """Refuses a sound file that holds what we cannot read. For safetensors that depends on the layer."""

    def is_quantized(self, key: str) -> bool:
        """Whether the reader decodes it, so that its entry is not what the file stores."""
        return False

    def close(self) -> None:
        self._opened.close()

    def _checked_header(self, size: int) -> dict:
        start = self._file.read(64)
        if kind := _other_kind(start):
            raise ValueError(f"{self.name} {kind}")
        if (length := struct.unpack("<Q", start[:8])[0]) > LARGEST_HEADER:
            raise ValueError(f"{self.name} has a header of {length:,} bytes, and the limit is {LARGEST_HEADER:,}")
        if 8 + length > size:
            raise ValueError(f"{self.name} is cut short, at {size:,} bytes. Download it again")
        self._file.seek(8)
        try:
            header = json.loads(self._file.read(length).decode())
            whole = 8 + length + _data_bytes(header)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{self.name} has a damaged header ({error})") from None
        if size < whole:
            raise ValueError(f"{self.name} is cut short: {size:,} of {whole:,} bytes. Download it again")
        return header

    def bytes_at(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)

    def read(self, key: str, device: torch.device, decoded_as: torch.dtype = torch.bfloat16) -> Tensor:
        entry = self.entries[key]
        return self._read_bytes(self.spans[key].start, entry.nbytes, device).view(TYPES[entry.type]).view(entry.shape)

    def in_batches(self, key: str, device: torch.device) -> Iterator[Tensor]:
        """A tensor's rows, as many at a time as suits its format."""
        yield self.read(key, device)

    def _read_bytes(self, position: int, size: int, device: torch.device) -> Tensor:
        """Not the library's reader, which fills fresh pages for each tensor and so reaches a GPU at under 1 GB/s."""
        data, chunk_bytes = torch.empty(size, dtype=torch.uint8, device=device), THREADS * PIECE_BYTES
        for start in range(0, size, chunk_bytes):
            chunk, offset = data[start : start + chunk_bytes], position + start
            if device.type == "cpu":
                self._fill(chunk, offset)
            else:
                if self._staging is None:
                    self._staging = torch.empty(
                        chunk_bytes, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda"
                    )
                chunk.copy_(self._fill(self._staging[: len(chunk)], offset))
        return data

    def _fill(self, chunk: Tensor, offset: int) -> Tensor:
        memory, pieces = chunk.numpy().data, zip(self._files, range(0, len(chunk), PIECE_BYTES), strict=False)
        jobs = [partial(_read_at, file, offset + at, memory[at : at + PIECE_BYTES]) for file, at in pieces]
        if sum(in_threads(jobs)) != len(chunk):
            raise ValueError(f"{self.name} was cut short while it was being read")
        return chunk


def header_bytes(entries: dict[str, Entry], metadata: dict[str, str]) -> bytes:
    """How a file begins whose tensors follow in this order. The library can only write a file from memory, whole."""
    header: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for key, entry in entries.items():
        header[key] = {"dtype": entry.type, "shape": entry.shape, "data_offsets": (offset, offset + entry.nbytes)}
        offset += entry.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
