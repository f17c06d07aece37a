"""One of ComfyUI's LTX blocks at LTX-2.5's widths, with our layers and with stock's. Prints its tables as JSON.

A process of its own, since it imports ComfyUI from COMFYUI_PATH.
"""

import json
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.doctor.clock import race_ms, timed_ms
from ..engine.doctor.tables import Row
from ..engine.families import LTX
from ..engine.formats.int8 import RotatedInt8
from ..engine.qwen_image21.benchmark.random_model import QK_NORM
from ..tests.support.measures import GIB, relative_error, vram_cap
from ..tests.support.random_weights import quantized_by_kitchen, with_outlier_rows
from .attention import CLIP, cudnn_attention
from .backends import import_comfyui
from .family_blocks import as_override

VIDEO_TOKENS, AUDIO_TOKENS, TEXT_TOKENS = 32_640, 126, 1024
HEADS, VIDEO, AUDIO = 32, 4096, 2048
CAP_GIB, END_ROWS = 20, 1024
PEER = "ComfyUI INT8"
DEVICE = torch.device("cuda", 0)


def _block(operations: Any, dtype: torch.dtype, device: torch.device) -> nn.Module:
    from comfy.ldm.lightricks.av_model import BasicAVTransformerBlock

    sizes = VIDEO, AUDIO, HEADS, HEADS, VIDEO // HEADS, AUDIO // HEADS, VIDEO, AUDIO
    options = {"apply_gated_attention": True, "cross_attention_adaln": True}
    block = BasicAVTransformerBlock(*sizes, **options, dtype=dtype, device=device, operations=operations)
    return nn.ModuleDict({"transformer_blocks": nn.ModuleList([block])})


def _random_weights(outliers: bool) -> dict[str, Tensor]:
    generator, weights = torch.Generator(DEVICE).manual_seed(0), {}
    layers = SimpleNamespace(Linear=nn.Linear, RMSNorm=nn.RMSNorm)
    for key, placeholder in _block(layers, torch.float32, torch.device("meta")).named_parameters():
        weight = torch.randn(placeholder.shape, generator=generator, device=DEVICE)
        if key.endswith("_norm.weight"):
            weight.fill_(QK_NORM)
        elif not key.endswith(".weight"):
            weight *= 0.2  # biases and modulation
        else:
            weight *= weight.shape[1] ** -0.5
            for layer, period, factor in (("to_k", 128, 8), ("to_v", 128, 50), ("net.0.proj", 1024, 10)):
                if outliers and key.endswith(f"{layer}.weight"):
                    weight = with_outlier_rows(weight, period, factor)
        weights[key] = weight.bfloat16()
    return weights


def _contender(weights: dict[str, Tensor], dtype: torch.dtype, linears: bool = False, attention: bool = False) -> Any:
    """Stock, but for what the flags make ours."""
    import comfy.ops

    from ..nodes.any_model.layers import swap_layers
    from ..nodes.common.attention_override import SLOT, AttentionOverride
    from ..nodes.common.call_counts import CallCounts

    model: Any = _block(comfy.ops.mixed_precision_ops({}, dtype), dtype, DEVICE)
    model.load_state_dict(weights, strict=False)
    model.requires_grad_(False)
    on_cudnn = as_override(cudnn_attention)
    options = {} if dtype == torch.float32 else {SLOT: AttentionOverride(on_cudnn, 0) if attention else on_cudnn}
    if linears and (left := swap_layers(model, LTX, RotatedInt8, CallCounts("layer"))[1]):
        raise SystemExit(f"These are not on our kernels: {left}")
    return partial(model["transformer_blocks"][0], transformer_options=options)


def _inputs(tokens: int, outliers: bool, dtype: torch.dtype) -> dict[str, Any]:
    generator = torch.Generator(DEVICE).manual_seed(1)

    def randn(*shape: int, spread: float = 1.0) -> Tensor:
        return torch.randn(1, *shape, generator=generator, device=DEVICE, dtype=torch.bfloat16).mul_(spread).to(dtype)

    def stream(length: int, width: int) -> Tensor:
        x = randn(length, width)
        if outliers:
            x[..., 5 :: width // 4] *= 32  # half of the energy
        return x

    def rotations(length: int, width: int) -> tuple[Tensor, bool]:
        angles = randn(length, HEADS, width // HEADS // 2, spread=4).bfloat16()
        cos, sin = angles.cos(), angles.sin()
        return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2)).to(dtype), True

    inputs: dict[str, Any] = {"x": (stream(tokens, VIDEO), stream(AUDIO_TOKENS, AUDIO))}
    for side, length, width in (("v", tokens, VIDEO), ("a", AUDIO_TOKENS, AUDIO)):
        inputs |= {f"{side}_context": randn(TEXT_TOKENS, width)}
        inputs |= {f"{side}_pe": rotations(length, width), f"{side}_cross_pe": rotations(length, AUDIO)}
        for name, count in {"": 9, "_prompt": 2, "_cross_scale_shift": 4, "_cross_gate": 1}.items():
            inputs[f"{side}{name}_timestep"] = randn(1, count * width, spread=0.2)
    return inputs


def _run(block: Any, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    return block(**inputs | {"x": tuple(x.clone() for x in inputs["x"])})


def _errors_and_speed(outliers: bool) -> list[Row]:
    """The error is that of what the block adds to the video and audio streams, against fp32."""
    bf16, inputs = _random_weights(outliers), _inputs(VIDEO_TOKENS, outliers, torch.bfloat16)
    int8 = quantized_by_kitchen(bf16)
    field = {
        "ComfyUI bf16": _contender(bf16, torch.bfloat16),
        PEER: _contender(int8, torch.bfloat16),
        "QuickDiT int8, exact attention": _contender(int8, torch.bfloat16, linears=True),
        "QuickDiT int8": _contender(int8, torch.bfloat16, linears=True, attention=True),
    }

    def added(block: Any, given: dict[str, Any]) -> list[Tensor]:
        return [after.float() - before for after, before in zip(_run(block, given), given["x"], strict=True)]

    expected = added(_contender(bf16, torch.float32), _inputs(VIDEO_TOKENS, outliers, torch.float32))
    errors = {name: list(map(relative_error, added(block, inputs), expected)) for name, block in field.items()}
    ms = race_ms({name: partial(_run, block, inputs) for name, block in field.items()}, seconds=0.8)
    return [
        {
            "weights": "outlier" if outliers else "plain",
            "contender": name,
            "block_ms": ms[name],
            "speedup": ms[PEER] / ms[name],
            "video_error": video,
            "video_to_peer": video / errors[PEER][0],
            "audio_to_peer": audio / errors[PEER][1],
        }
        for name, (video, audio) in errors.items()
    ]


def _whole_clip() -> list[Row]:
    """Under the cap, against stock bf16 without one."""
    bf16 = _random_weights(False)
    with vram_cap(CAP_GIB):
        block = _contender(quantized_by_kitchen(bf16), torch.bfloat16, linears=True, attention=True)
        inputs = _inputs(CLIP, False, torch.bfloat16)
        ends = slice(END_ROWS), slice(-END_ROWS, None)
        before = [inputs["x"][0][:, rows].float() for rows in ends]
        torch.cuda.reset_peak_memory_stats()
        row: Row = {"tokens": CLIP, "cap_gib": CAP_GIB, "block_ms": timed_ms(partial(block, **inputs))}  # in place
        row["peak_gib"] = torch.cuda.max_memory_allocated() / GIB
    expected = _contender(bf16, torch.bfloat16)(**_inputs(CLIP, False, torch.bfloat16))[0]
    for name, rows, start in zip(("first_rows_error", "last_rows_error"), ends, before, strict=True):
        row[name] = relative_error(inputs["x"][0][:, rows] - start, expected[:, rows] - start)
    return [row]


def main() -> None:
    import_comfyui()
    with torch.inference_mode():
        tables = {
            "LTX block": _errors_and_speed(False) + _errors_and_speed(True),
            "LTX block of a 3K clip": _whole_clip(),
        }
    print(json.dumps(tables))


if __name__ == "__main__":
    main()
