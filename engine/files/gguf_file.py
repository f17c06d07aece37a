"""One GGUF file, as if it were a safetensors file of floats. The `gguf` package decodes the quantized tensors."""

import math
from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from torch import Tensor

from ..log import some
from .gguf_header import damaged, read_header
from .gguf_quirks import lost_config, lost_tensors, real_shapes
from .tensor_file import CPU, TYPES, Entry, TensorFile
from .threads import in_threads

DECODED = "BF16"  # what a quantized tensor shows as. ComfyUI would compute in fp32 if it were handed that
CONVROT = "comfy.gguf.quant."
PIECE = 1 << 20  # values that a thread decodes at a time. On fewer, the threads wait for each other's Python
BATCH = 8 * PIECE


@cache
def _is_decoded(kind: GGMLQuantizationType) -> bool:
    try:
        dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _decode(data: np.ndarray, kind: GGMLQuantizationType, out: np.ndarray) -> None:
    with np.errstate(all="ignore"):  # a damaged scale gives NaN, which the caller names
        out[:] = dequantize(data, kind)  # flat, or the package would take 16 rows at a time


class GgufFile(TensorFile):
    _decoded: Tensor | None = None

    def _read_header(self, size: int) -> None:
        header = read_header(self._file, self.name, size)
        shapes, self._values, end = real_shapes(header, self.name), header.values, 0
        # A converter may have copied its source's notes on quantization, which no longer hold.
        self.metadata = {k: x for k, x in header.values.items() if isinstance(x, str) and k != "_quantization_metadata"}
        self.entries, self.spans = {}, {}
        self._quantized: dict[str, GGMLQuantizationType] = {}
        self._unknown: set[str] = set()
        for key, (shape, number, offset) in sorted(header.tensors.items(), key=lambda item: item[1].offset):
            if number not in GGML_QUANT_SIZES:
                self._unknown.add(f"number {number}")
                continue
            block, block_bytes = GGML_QUANT_SIZES[kind := GGMLQuantizationType(number)]
            blocks, rest = divmod(math.prod(shape), block)
            if rest or (blocks and offset < end) or max(shape, default=0) >= 2**63:
                raise damaged(self.name, f"the bytes of {key} do not fit its shape or its neighbours")
            self.entries[key] = Entry(kind.name if kind.name in TYPES else DECODED, shapes[key])
            self.spans[key] = range(offset, offset + blocks * block_bytes)
            end = max(end, self.spans[key].stop)
            if blocks and kind.name not in TYPES:
                self._quantized[key] = kind
        if size < end:
            raise ValueError(
                f"{self.name} is a GGUF file that is cut short: {size:,} of {end:,} bytes. Download it again"
            )

    def require_usable(self) -> None:
        if isinstance(parts := self._values.get("split.count"), int) and parts > 1:
            raise ValueError(
                f"{self.name} is one of {parts} parts of a split GGUF file. Use a file in one piece, or join the parts "
                "with llama.cpp's `llama-gguf-split --merge`"
            )
        if rotated := sorted(key.removeprefix(CONVROT) for key in self._values if key.startswith(CONVROT)):
            raise ValueError(
                f"{self.name} is a GGUF file with ConvRot weights (Q8_CR or Q4_CR), which QuickDiT does not read: "
                f"{some(rotated)}. Use an ordinary GGUF file, or the INT8 safetensors file"
            )
        if unknown := self._unknown | {kind.name for kind in self._quantized.values() if not _is_decoded(kind)}:
            raise ValueError(
                f"{self.name} has tensors of the GGUF type {some(sorted(unknown))}, which the installed gguf package "
                "cannot decode. Update it with `pip install -U gguf`, or use another file, such as Q4_K or Q8_0"
            )
        if lost := lost_tensors(set(self.entries)):
            raise ValueError(
                f"{self.name} is a GGUF file that lacks {some(lost)}: its converter left out the tensors of five "
                "dimensions. Use another GGUF file of this model, or its safetensors file"
            )
        if lost_config(set(self.entries), self.metadata):
            raise ValueError(
                f"{self.name} is a GGUF file that has lost the `config` in its metadata, and ComfyUI cannot build this "
                "model without that. Use a GGUF file from a newer converter, or the safetensors file"
            )

    def is_quantized(self, key: str) -> bool:
        return key in self._quantized

    def read(self, key: str, device: torch.device, decoded_as: torch.dtype = TYPES[DECODED]) -> Tensor:
        if key not in self._quantized:
            return super().read(key, device)
        tensor, start = torch.empty(self.entries[key].shape, dtype=decoded_as, device=device), 0
        for rows in self.in_batches(key, device):
            tensor[start : start + len(rows)] = rows
            start += len(rows)
        return tensor

    def in_batches(self, key: str, device: torch.device) -> Iterator[Tensor]:
        """A quantized tensor's are fp32."""
        if key not in self._quantized:
            yield from super().in_batches(key, device)
            return
        shape = self.entries[key].shape
        row = math.prod(shape[1:])
        step = max(1, BATCH // row)
        for first in range(0, shape[0], step):
            rows = torch.empty(min(step, shape[0] - first), *shape[1:], dtype=torch.float32, device=device)
            for at, values in enumerate(rows.view(-1).split(BATCH)):
                values.copy_(self._decode_batch(key, first * row + at * BATCH, len(values), device))
            yield rows

    def _decode_batch(self, key: str, start: int, count: int, device: torch.device) -> Tensor:
        """Values that the next call overwrites. A reshaped tensor's rows may start and end inside a block."""
        block, block_bytes = GGML_QUANT_SIZES[kind := self._quantized[key]]
        first, skipped = divmod(start, block)
        blocks = -(-(skipped + count) // block)
        if self._decoded is None:
            # glibc keeps freed memory up to twice the largest block that it has seen freed, of under 32 MiB. Without
            # this one, the decoder's scratch is fresh pages for each piece, which takes as long as decoding.
            np.empty(30 << 20, np.uint8)
            self._decoded = torch.empty(
                BATCH + PIECE, dtype=torch.float32, device=CPU, pin_memory=device.type == "cuda"
            )
        data = self._read_bytes(self.spans[key].start + first * block_bytes, blocks * block_bytes, CPU)
        pieces = data.split(PIECE // block * block_bytes), self._decoded[: blocks * block].split(PIECE)
        in_threads([partial(_decode, x.numpy(), kind, out.numpy()) for x, out in zip(*pieces, strict=True)])
        return self._decoded[skipped : skipped + count]
