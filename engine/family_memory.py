"""How many bytes a model needs that runs as ComfyUI's module, from its file's header alone."""

import math
import re
from functools import cache
from typing import NamedTuple

import torch

from .families import LTX, Family
from .files.checkpoint import Checkpoint
from .files.tensor_file import Entry
from .formats.precision import Precision
from .formats.stored import FLOATS, FP8_TYPES
from .geometry import Geometry
from .hub.catalog import known_files
from .known_family import second_copies
from .layer_plan import Shapes, Target, fails_in_comfyui, is_replaced, matrices, plan_layers
from .single_layers import CHUNK_ROWS

LTX_25_FILE = "diffusion_models/ltx-2.5-22b-distilled-transformer-bf16.safetensors"
HELD_COPIES = 5  # of the tokens at the model's width: a block's input, that modulated, and about three of RoPE's tables


class Sizes(NamedTuple):
    family: Family
    geometry: Geometry
    linears: Shapes
    weight_bytes: int


@cache
def _held_bytes(target: Target, dtype: torch.dtype) -> int:
    """A weight has a fixed part and a part for each row, so two small ones tell both."""
    (n, k), precision = target
    one, two = (precision.quantize(torch.ones(rows, k, dtype=dtype, device="cpu")).nbytes for rows in (1, 2))
    return one + (n - 1) * (two - one)


def file_sizes(
    checkpoint: Checkpoint, family: Family, precision: Precision, by_name: bool, dtype: torch.dtype
) -> Sizes:
    plan, linears = plan_layers(checkpoint, family, precision, by_name), matrices(checkpoint, family.is_ours)
    if not linears:
        raise checkpoint.error("its blocks have no layer in a format that QuickDiT reads")
    # ComfyUI may keep FP8 weights that have no scale, but only in a model with no other quantized layer.
    widens_fp8 = bool(plan) or any(key.endswith(".weight_scale") for key in checkpoint.entries)

    def kept_bytes(key: str, entry: Entry) -> int:
        layer, _, part = key.rpartition(".")
        if part == "weight_scale" and fails_in_comfyui(checkpoint, layer):
            return 0
        if f"{layer}.weight_scale" in checkpoint.entries or f"{layer}.comfy_quant" in checkpoint.entries:
            is_widened = part == "bias" or fails_in_comfyui(checkpoint, layer)
        else:
            is_widened = entry.type in FLOATS or (widens_fp8 and entry.type in FP8_TYPES)
        return math.prod(entry.shape) * dtype.itemsize if is_widened else entry.nbytes

    unloaded = second_copies(checkpoint, family) | checkpoint.attention_hints.keys()
    kept = (
        kept_bytes(key, x)
        for key, x in checkpoint.entries.items()
        if not is_replaced(key, plan) and key not in unloaded
    )
    weight_bytes = sum(_held_bytes(target, dtype) for target in plan.values()) + sum(kept)
    variant = family.variant
    if variant and (last := checkpoint.entries.get(variant.key)) and last.shape[:1] == (variant.rows,):
        return Sizes(family, variant.geometry, linears, weight_bytes)
    return Sizes(family, family.geometry, linears, weight_bytes)


def ltx_linears(blocks: int, video: int, audio: int) -> Shapes:
    block: Shapes = {}
    for module, (queries, keys, inner) in {
        **dict.fromkeys(["attn1", "attn2"], (video, video, video)),
        **dict.fromkeys(["audio_attn1", "audio_attn2"], (audio, audio, audio)),
        "audio_to_video_attn": (video, audio, audio),
        "video_to_audio_attn": (audio, video, audio),
    }.items():
        layers = {"to_q": (inner, queries), "to_k": (inner, keys), "to_v": (inner, keys), "to_out.0": (queries, inner)}
        block |= {f"{module}.{layer}": shape for layer, shape in layers.items()}
    for module, width in {"ff": video, "audio_ff": audio}.items():
        block |= {f"{module}.net.0.proj": (4 * width, width), f"{module}.net.2": (width, 4 * width)}
    return {f"transformer_blocks.{i}.{layer}": shape for i in range(blocks) for layer, shape in block.items()}


def ltx_25_sizes(precision: Precision) -> Sizes:
    """As loaded from the published bf16 file, whose size gives that of all the other layers."""
    linears, dtype = ltx_linears(48, 4096, 2048), LTX.dtype
    file_bytes = next(file.size for file in known_files() if file.path == LTX_25_FILE and file.size)
    saved = sum(math.prod(x) * dtype.itemsize - _held_bytes(Target(x, precision), dtype) for x in linears.values())
    return Sizes(LTX, LTX.geometry, linears, file_bytes - saved)


def activation_bytes(sizes: Sizes, tokens: int, precision: Precision, attention: str) -> int:
    """An estimate for one prompt, from the widths: ComfyUI's code decides what is alive at once."""
    largest, mlps = max(sizes.linears.values(), key=math.prod), re.compile(rf"({sizes.family.chunked_mlps})\.")
    width, itemsize = min(largest), sizes.family.dtype.itemsize
    projected = max([3 * width, *(shape[0] for layer, shape in sizes.linears.items() if not mlps.match(layer))])
    # q, k and v, as much again for their norms, RoPE and the result, and the 8-bit copies of k and v.
    attending = tokens * (2 * projected + width * (attention == "8bit"))
    mlp = tokens * width + 3 * min(tokens, CHUNK_ROWS) * max(largest)
    return (HELD_COPIES * tokens * width + max(attending, mlp)) * itemsize + math.prod(largest) * precision.EXPANDS
