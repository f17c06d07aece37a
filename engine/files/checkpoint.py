"""A model's layers, whatever their files, key prefix and format. The whole float model is never in memory."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...kernels.common.hadamard import GROUP
from ..formats import QUANTIZED, STORED_FORMATS
from ..formats.precision import Precision, Weight, row_chunks
from ..formats.stored import FLOATS, FP8_TYPES, PACKED, Options, rotation_group
from ..log import some
from .model_files import ModelFiles, is_gguf, read_json
from .tensor_file import CPU, Entry, TensorFile
from .unwritten import IncompleteModel, require_written

LARGEST_MARKER = 4096
OLD_NAMES = {"scale_weight": "weight_scale", "scale_input": "input_scale"}  # as `scaled_fp8` files have them
UNNEEDED_PARTS = ("comfy_quant", "input_scale")  # our activations are scaled row by row as they come
HINT = ".comfy_attention.config"  # ends the key of a JSON text that names the attention to prefer in a module
HINT_FOR_8BIT = "comfy_kitchen_int8"
COMFYUI_PREFIXES = ("model.diffusion_model.", "model.model.", "net.", "model.", "")  # as it prefers them


class Checkpoint:
    def __init__(self, files: ModelFiles, opened: Sequence[TensorFile], anchors: Sequence[str]) -> None:
        """`anchors`: for each model, a key that it has once. What stands before that is the prefix of all its keys."""
        self.files, self.name, self.is_gguf = files, files.name, files.is_gguf
        self.metadata = {key: value for file in opened for key, value in file.metadata.items()}
        stored = [(file, key) for file in opened for key in file.entries]
        # Keys outside the prefix belong to the text encoder or VAE of an all-in-one file.
        self.prefix = self._main({k.removesuffix(a) for _, k in stored for a in anchors if f".{k}".endswith(f".{a}")})
        self.places: dict[str, tuple[TensorFile, str]] = {}
        for file, key in stored:
            if key.startswith(self.prefix):
                layer, dot, part = key.removeprefix(self.prefix).rpartition(".")
                if (name := layer + dot + OLD_NAMES.get(part, part)) in self.places:
                    raise self.error(f"it holds {name} twice")
                self.places[name] = file, key
        self.other_parts = {key: file for file, key in stored if not key.startswith(self.prefix)}
        self.entries: dict[str, Entry] = {name: file.entries[key] for name, (file, key) in self.places.items()}

    def _main(self, prefixes: set[str]) -> str:
        """Training leaves averaged (EMA) copies beside the weights. The one to run is the one that ComfyUI runs."""
        known = [prefix for prefix in COMFYUI_PREFIXES if prefix in prefixes]
        plain = [prefix for prefix in prefixes if "ema" not in re.split("[._]", prefix.lower())]
        if len(candidates := known[:1] or plain or list(prefixes)) > 1:
            raise self.error(
                f"it holds several models, under {some(map(repr, sorted(candidates)))}. Save one by itself."
            )
        return candidates[0] if candidates else ""

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.name}: {problem}")

    def options(self, layer: str) -> Options:
        """A quantized layer's `format` and its options; nothing for a float layer."""
        if layer in self._markers:
            return self._markers[layer]
        if (stored_as := self.entries[f"{layer}.weight"].type) in FP8_TYPES:
            return {"format": "float8_e4m3fn" if stored_as == FP8_TYPES[0] else "float8_e5m2"}
        return self.unmarked_layers.get(layer, {})

    @cached_property
    def unmarked_layers(self) -> dict[str, Options]:
        """Quantized layers whose format shows only in their tensors, with the marker that each lacks."""
        formats = {stored.told_by: name for name, stored in STORED_FORMATS.items() if stored.told_by}
        keys = (key.rpartition(".") for key in self.entries)
        found = {layer: formats[part] for layer, _, part in keys if part in formats and layer not in self._markers}
        weights = {layer: self.entries.get(f"{layer}.weight") for layer in found}
        packed = {layer: {"format": found[layer]} for layer, x in weights.items() if x and x.type in PACKED}
        return {layer: self.options(layer) for layer in self.unmarked_fp8_layers} | packed

    @cached_property
    def unmarked_fp8_layers(self) -> list[str]:
        """Those whose scales ComfyUI's own loader ignores. It marks the layers of a `scaled_fp8` file by itself."""
        scaled = (key.removesuffix(".weight_scale") for key in self.entries if key.endswith(".weight_scale"))
        weights = {layer: self.entries.get(f"{layer}.weight") for layer in scaled if layer not in self._markers}
        fp8 = [layer for layer, weight in weights.items() if weight and weight.type in FP8_TYPES]
        return [] if "scaled_fp8" in self.entries else fp8

    def own_precision(self, layer: str) -> Precision | None:
        """That which runs a checked layer as its file means. None for a float layer, or a format without a kernel."""

        def type_of(part: str) -> str | None:
            return entry.type if (entry := self.entries.get(f"{layer}.{part}")) else None

        options = self.options(layer)
        readers = [
            x for x in QUANTIZED.values() if options.get("format") in x.READS and rotation_group(options) == GROUP
        ]
        return next((x for x in readers if x.is_meant_by(options, type_of)), None)

    def holds(self, layer: str, precision: Precision) -> bool:
        """Whether `rows` gives the layer's own codes in that precision."""
        return self.own_precision(layer) is not None and self.options(layer)["format"] in precision.READS

    def checked_parts(self, layer: str, shape: tuple[int, ...]) -> list[str]:
        """The tensors that make up a layer. Refuses, from the header alone, one that `rows` could not read."""
        if (weight := self.entries.get(f"{layer}.weight")) is None:
            raise self.error(f"{layer}.weight is missing")
        if not (options := self.options(layer)):
            if weight.type not in FLOATS or f"{layer}.weight_scale" in self.entries:
                raise self.error(f"{layer}.weight is quantized ({weight.type}) in a format that the file does not name")
        elif (name := str(options.get("format"))) not in STORED_FORMATS:
            raise self.error(f"{layer} is stored as {name!r}. QuickDiT reads {', '.join(STORED_FORMATS)}")
        elif len(shape) == 2:
            return self._checked_quantized_parts(layer, shape, options)
        elif weight.type not in FP8_TYPES or f"{layer}.weight_scale" in self.entries:
            raise self.error(f"{layer} is marked {name}, but is no matrix")
        if weight.shape != shape:
            raise self.error(f"{layer}.weight has shape {list(weight.shape)}, but the other layers imply {list(shape)}")
        return ["weight"]

    def _checked_quantized_parts(self, layer: str, shape: tuple[int, ...], options: Options) -> list[str]:
        try:
            expected = STORED_FORMATS[options["format"]].parts(shape[0], shape[1], options)
        except ValueError as error:
            raise self.error(f"{layer}: {error}") from None
        found = {part: self.entries.get(f"{layer}.{part}") for part in expected}
        for part, (types, shapes, required) in expected.items():
            entry = found[part]
            if (entry.type not in types or entry.shape not in shapes) if entry else required:
                actual = f"is {entry.type} {list(entry.shape)}" if entry else "is missing"
                raise self.error(f"{layer}.{part} {actual}, but {options['format']} needs {types[0]} {list(shapes[0])}")
        return [part for part, entry in found.items() if entry]

    def unread_keys(self, shapes: dict[str, tuple[int, ...]]) -> list[str]:
        read = {
            f"{layer}.{part}"
            for layer, shape in shapes.items()
            for part in (*self.checked_parts(layer, shape), *UNNEEDED_PARTS)
        }
        return sorted(self.entries.keys() - read - {"scaled_fp8", *self.attention_hints})

    @cached_property
    def attention_hints(self) -> dict[str, list[object]]:
        """By key, the methods that each names. ComfyUI takes the first that it has, and skips unknown ones."""
        hints = {}
        for key in sorted(key for key in self.entries if key.endswith(HINT)):
            try:
                hint = self._read_json(key)
                hints[key] = [option.get("attention") for option in (hint if isinstance(hint, list) else [hint])]
            except (ValueError, AttributeError, RecursionError):
                raise self.error(f"its attention hint {key} is damaged. Download the file again.") from None
        return hints

    def rows(
        self, layer: str, shape: tuple[int, ...], device: torch.device, precision: Precision | None
    ) -> Iterator[Tensor | Weight]:
        """A layer in chunks of rows: floats, or codes where the file has them in `precision` or on INT8's grid."""
        peaks = list[Tensor]()
        for chunk in self._chunks(layer, shape, device, precision):
            for values in [chunk] if isinstance(chunk, Tensor) else chunk.magnitudes():
                peaks += torch.aminmax(values)
            yield chunk
        if not torch.stack(peaks).isfinite().all():
            raise self.error(f"{layer} holds NaN or infinity, so the file is damaged. Download it again.")

    def _chunks(
        self, layer: str, shape: tuple[int, ...], device: torch.device, precision: Precision | None
    ) -> Iterator[Tensor | Weight]:
        names, options = self.checked_parts(layer, shape), self.options(layer)
        if not options or len(shape) != 2:
            file, key = self.places[f"{layer}.weight"]
            for batch in file.in_batches(key, device):
                yield from (batch[rows].float() for rows in row_chunks(batch.shape, device))
            return
        parts = {part: self.read(f"{layer}.{part}", device) for part in names}
        is_kept = precision and self.holds(layer, precision)
        decode = precision.read if precision and is_kept else STORED_FORMATS[options["format"]].decode
        for rows in row_chunks(shape, device):
            chunk = decode(parts, rows, options)
            yield chunk[:, : shape[1]] if isinstance(chunk, Tensor) else chunk

    def read(self, name: str, device: torch.device = CPU, decoded_as: torch.dtype = torch.bfloat16) -> Tensor:
        """One tensor, as it is stored. One that GGUF has quantized is decoded."""
        file, key = self.places[name]
        return file.read(key, device, decoded_as)

    def is_decoded(self, name: str) -> bool:
        file, key = self.places[name]
        return file.is_quantized(key)

    def _read_json(self, name: str) -> Any:
        if self.entries[name].type != "U8" or self.entries[name].nbytes > LARGEST_MARKER:
            raise ValueError(f"{name} is not a short text")
        return json.loads(self.read(name).numpy().tobytes())

    @cached_property
    def _markers(self) -> dict[str, dict[str, Any]]:
        """As in ComfyUI, the header overrules a marker tensor."""
        try:
            keys = (key for key in self.entries if key.endswith(".comfy_quant"))
            markers = {key.removesuffix(".comfy_quant"): self._read_json(key) for key in keys}
            if listed := self.metadata.get("_quantization_metadata"):
                markers |= {name.removeprefix(self.prefix): m for name, m in json.loads(listed)["layers"].items()}
            return {layer: {"format": None} | (m.get("params") or {}) | m for layer, m in markers.items()}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise self.error(f"its notes on how it was quantized are damaged ({error!r}). Download it again.") from None


def _require_listed(files: ModelFiles, opened: Sequence[TensorFile]) -> None:
    listed = read_json(files.shard_index)["weight_map"] if files.shard_index else {}
    if missing := sorted(set(listed).difference(*(file.entries for file in opened))):
        raise IncompleteModel(f"{files.name} lists tensors that its shards lack: {some(missing)}. Download them again")


def open_tensor_file(path: Path, name: str | None = None) -> TensorFile:
    if not is_gguf(path):
        return TensorFile(path, name)
    try:
        from .gguf_file import GgufFile  # here, so that all else runs after an update without `pip install`
    except ImportError as error:
        raise OSError(  # not a ValueError, which says that the file is wrong
            f"{name or path.name} is a GGUF file, and the gguf package is missing or too old ({error}). "
            "Run `pip install -U gguf` with ComfyUI's Python, and start again"
        ) from error
    return GgufFile(path, name)


@contextmanager
def open_checkpoint(files: ModelFiles, anchors: Sequence[str] = ()) -> Iterator[Checkpoint]:
    """Raises at the end if the files changed meanwhile, since what was read may be half old and half new."""
    stamps = files.stamps()
    with ExitStack() as stack:
        opened = [stack.enter_context(closing(open_tensor_file(path))) for path in files.weights]
        for file in opened:
            file.require_usable()
            require_written(file)
        _require_listed(files, opened)
        yield Checkpoint(files, opened, anchors)
    files.require_unchanged(stamps)
