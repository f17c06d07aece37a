"""What a precision's file must say: the class is the precision, and an instance is a weight in it."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.common.tensors import Tensors
from ...kernels.gemm import Epilogue, Vector, in_file_order
from ...kernels.gpu import Tuning
from ...kernels.operations import Operations
from ...kernels.probes.answers import Check, Use
from ...kernels.selfcheck import checks_of
from .stored import Options, Parts, StoredFormat

Same = TypeVar("Same", bound="Weight")
ByRows = TypeVar("ByRows", bound="QuantizedByRows")
Precision = type["Weight"]
MARKER_BYTES = 80  # padded, so that the tensors after it stay aligned to their type in a mapped file


class Rows(NamedTuple):
    """A layer's input: x or, with a modulation, LayerNorm(x) * (1 + modulation)."""

    x: Tensor  # [M, K]
    modulation: Tensor | None = None  # [K]
    eps: float = 0.0

    def in_torch(self) -> Tensor:
        x, modulation, eps = self
        return x if modulation is None else F.layer_norm(x, x.shape[1:], 1 + modulation, eps=eps)


@dataclass(frozen=True)
class Linear(Tensors, ABC):
    """A weight [N, K] as the kernels read it, with its epilogue."""

    epilogue: Epilogue

    @abstractmethod
    def apply(self, ops: Operations, rows: Rows, out: Tensor, vector: Vector = None) -> None:
        """Fills or updates `out`, as the epilogue says."""

    def product(self, ops: Operations, x: Tensor, n: int) -> Tensor:
        """x [M, K] -> [M, N], without the epilogue."""
        replace(self, epilogue=Epilogue.STORE).apply(ops, Rows(x), y := x.new_empty(len(x), n))
        return in_file_order(y, self.epilogue)


def marker_of(options: Options) -> Tensor:
    return torch.tensor(list(json.dumps(options).encode().ljust(MARKER_BYTES)), dtype=torch.uint8, device="cpu")


def row_chunks(shape: Sequence[int], device: torch.device) -> list[slice]:
    """The rows to widen to fp32 at a time: what fits a CPU's cache, or keeps a GPU busy."""
    rows = max(1, (1 << 19 if device.type == "cpu" else 1 << 23) // math.prod(shape[1:]))
    return [slice(start, min(start + rows, shape[0])) for start in range(0, shape[0], rows)]


def noise_like(x: Tensor, dither: torch.Generator) -> Tensor:
    return torch.rand(x.shape, generator=dither, dtype=torch.float32, device=dither.device).to(x.device)


def near_rows(edited: Tensor, before: Tensor) -> Tensor:
    """Which are within about a 4-bit step. The old grid serves those: a new one would round it all again."""
    return (edited - before).norm(dim=1) <= 0.2 * before.norm(dim=1)


@dataclass(frozen=True)
class Weight(Tensors, ABC):
    """A weight [N, K], or some of its rows, with the numbers and in the order that a file has."""

    NAME: ClassVar[str]
    TOOLTIP: ClassVar[str]  # it follows the name
    BITS: ClassVar[int] = 8
    QUANTIZES: ClassVar[bool] = True
    FALLBACK: ClassVar[Precision]  # under `auto`, when a self-check fails. It holds the same weights, or nearly
    EXPANDS: ClassVar[bool] = False  # each product may make an INT8 copy of the weight, in the file's order
    HIDDEN_COPIES: ClassVar[int] = 2  # scratch of an MLP, in copies of its hidden rows
    LOADING_BYTES: ClassVar[int] = 6  # scratch for each value of a layer that is being quantized
    DEPENDS_ON_GPU: ClassVar[bool] = False  # what `arrange` gives
    HOLDS_OTHER_GRIDS: ClassVar[bool] = False  # other formats decode to its codes, so their LoRAs need dither too

    STORED: ClassVar[Mapping[str, StoredFormat]] = {}  # the formats that it defines, by ComfyUI's names
    READS: ClassVar[tuple[str, ...]] = ()  # those whose codes `read` keeps
    OLD_COMFYUI_READS: ClassVar[bool] = True
    MARKER: ClassVar[Options]  # of ComfyUI's nearest format
    KITCHEN_LAYOUT: ClassVar[tuple[str, Options]]  # comfy-kitchen's name and options for that, to race against
    WRITES: ClassVar[Mapping[str, str]] = {}  # the type of each part that `written` gives; none if it has no file

    @classmethod
    def runs_as(cls, tuning: Tuning, is_files_own: bool, gpu: str) -> tuple[Precision, str | None]:
        """With a notice, if that is not what its name says."""
        return cls, None

    @staticmethod
    def is_fastest_on(tuning: Tuning) -> bool:
        """Whether `fastest` takes it, and not the default."""
        return False

    @staticmethod
    def is_meant_by(options: Options, type_of: Callable[[str], str | None]) -> bool:
        """Whether a layer in a format of `READS` should run in it. `type_of` gives the type of a part that it has."""
        return True

    @classmethod
    def read(cls: type[Same], parts: Parts, rows: slice, options: Options) -> Same:
        return cls.STORED[options["format"]].decode(parts, rows, options)

    @classmethod
    def for_files(cls) -> Precision:
        """What `convert` quantizes to."""
        return cls

    def written(self, layer: str) -> Iterable[Tensor]:
        return self

    @classmethod
    def marker(cls) -> Tensor:
        return marker_of(cls.MARKER)

    @classmethod
    def checks(cls, tuning: Tuning, dtype: torch.dtype, uses: Iterable[Use]) -> list[Check]:
        uses = (use._replace(file_order=use.file_order or cls.EXPANDS) for use in uses)
        return checks_of(cls.kernels(tuning), dtype, uses)

    @classmethod
    @abstractmethod
    def quantize(cls: type[Same], weight: Tensor, dither: torch.Generator | None = None) -> Same:
        """To the nearest code or, with `dither`, up or down at random so that each is right on average."""

    @classmethod
    def stack(cls: type[Same], chunks: Iterable[Same]) -> Same:
        return cls(*map(torch.cat, zip(*chunks, strict=True)))

    def edited(self: Same, weight: Tensor, dither: torch.Generator) -> Same:
        """`weight`, which is this one with a LoRA merged in. Rounding to nearest would erase a small change."""
        return self.quantize(weight, dither)

    def multiply(self, ops: Operations, x: Tensor, out: Tensor, bias: Tensor | None) -> None:
        """For a weight that stays as it is between uses."""
        self.arrange(ops, Epilogue.STORE if bias is None else Epilogue.BIASED).apply(ops, Rows(x), out, bias)

    def magnitudes(self) -> list[Tensor]:
        """Far fewer numbers than `dequantize` gives, among which any NaN or infinity of the weight shows."""
        return [part for part in self if part.is_floating_point()]

    @abstractmethod
    def dequantize(self) -> Tensor:
        """fp32 [N, K], with any rotation undone."""

    @abstractmethod
    def arrange(self, ops: Operations, epilogue: Epilogue) -> Linear:
        """A SwiGLU weight has its gate rows first."""

    @staticmethod
    @abstractmethod
    def arranged_bytes(n: int, k: int, tuning: Tuning, dtype: torch.dtype) -> int: ...

    @staticmethod
    @abstractmethod
    def kernels(tuning: Tuning) -> tuple[str, ...]:
        """Those that multiply by it, in order, by their names in `Operations`."""


@dataclass(frozen=True)
class QuantizedByRows(Weight):
    """Each row is quantized alone, so a float weight never has to be whole in memory."""

    @classmethod
    def quantize(cls: type[ByRows], weight: Tensor, dither: torch.Generator | None = None) -> ByRows:
        chunks = row_chunks(weight.shape, weight.device)
        return cls.stack(cls.quantize_chunk(weight[rows].float(), dither) for rows in chunks)

    @classmethod
    @abstractmethod
    def quantize_chunk(cls: type[ByRows], chunk: Tensor, dither: torch.Generator | None = None) -> ByRows: ...
