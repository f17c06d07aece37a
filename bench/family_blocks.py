"""One of ComfyUI's own blocks of each family, with our layers and with its own. Prints its tables as JSON.

A process of its own, since it imports ComfyUI from COMFYUI_PATH.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import comfy_kitchen as ck
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..engine import single_layers
from ..engine.doctor.clock import race_ms, repeat
from ..engine.doctor.tables import Row
from ..engine.formats import DEFAULT, LowRankInt4, Nvfp4
from ..engine.formats.precision import Precision
from ..kernels.gpu import resolve_device
from ..tests.support.family_jobs import quantized
from ..tests.support.measures import relative_error
from .attention import cudnn_attention
from .backends import import_comfyui
from .full_size import LTX, MODELS, FullSize, random_tensor
from .rtx_race import as_on_rtx, times_by_kind
from .stand_in import stand_in_instructions

DEVICE = resolve_device(None)
SECONDS, CALLS = 0.25, 4  # calls in a row, as in a model, so that launching overlaps running
SHORT = 2048  # keys, below which ComfyUI's INT8 attention is also tried turned off
STREAMS = ("x", "img", "txt", "hidden_states", "encoder_hidden_states")  # a block may add to them in place
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # on [B, H, S, D]
Call = tuple[tuple[Any, ...], dict[str, Any]]


def as_override(attend: Attend) -> Callable[..., Tensor]:
    """For ComfyUI's slot. These blocks pass no mask."""

    def override(_original: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, *_mask: None, **options: Any) -> Tensor:
        if not options.get("skip_reshape"):
            q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
        return attend(q, k, v).transpose(1, 2).flatten(2)

    return override


def _model(size: FullSize, weights: dict[str, Tensor]) -> nn.Module:
    import comfy.ops

    model = size.build(comfy.ops.mixed_precision_ops({}, size.family.dtype), DEVICE)
    model.load_state_dict({key: x.cpu() if key.endswith("quant") else x for key, x in weights.items()}, strict=False)
    return model.requires_grad_(False).to(DEVICE)


def _on_our_kernels(size: FullSize, floats: dict[str, Tensor], int8: dict[str, Tensor], precision: Precision) -> Any:
    from ..nodes.any_model.layers import swap_layers
    from ..nodes.any_model.load import put_weights
    from ..nodes.any_model.quantized_tensor import as_comfyui_tensor
    from ..nodes.common.call_counts import CallCounts

    model = _model(size, int8)
    for layer in _linears(size, floats) if precision is not DEFAULT else ():
        weight = floats[f"{layer}.weight"]
        put_weights(model, {layer: as_comfyui_tensor(precision.quantize(weight), tuple(weight.shape))})
    if left := swap_layers(model, size.family, precision, CallCounts("layer"))[1]:
        raise SystemExit(f"These are not on our kernels: {left}")
    return model


def _linears(size: FullSize, weights: dict[str, Tensor]) -> list[str]:
    return [layer for key in weights if size.family.is_ours(layer := key.removesuffix(".weight"))]


def _block_inputs(size: FullSize, model: nn.Module) -> dict[str, Call]:
    """As the model's own code gives them to each block."""
    calls, randn = {}, partial(torch.randn, generator=torch.Generator(DEVICE).manual_seed(1), device=DEVICE)

    def record(name: str, _block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls[name] = _with_new_streams((args, kwargs))

    parts, text = [randn(shape, dtype=size.family.dtype) for shape in size.latent], randn(1, *size.text)
    x, level = parts if parts[1:] else parts[0], torch.full([1], 0.5, device=DEVICE)
    time = (level, level) if size is LTX else level  # of the video and the audio
    with ExitStack() as hooks:
        for name in size.blocks:
            block = model.get_submodule(name)
            hooks.enter_context(block.register_forward_pre_hook(partial(record, name), with_kwargs=True))
        model(x, time, text.to(size.family.dtype), num_tokens=size.text[0], transformer_options={})
    return calls


def _with_new_streams(call: Call) -> Call:
    def clone(x: Any) -> Any:
        return x.clone() if isinstance(x, Tensor) else tuple(map(clone, x))

    args, kwargs = call
    return (*clone(args[:1]), *args[1:]), {key: clone(x) if key in STREAMS else x for key, x in kwargs.items()}


def _run(block: nn.Module, call: Call, attention: Callable[..., Tensor]) -> Any:
    args, kwargs = _with_new_streams(call)
    return block(*args, **kwargs | {"transformer_options": {"optimized_attention_override": attention}})


def _added(block: nn.Module, call: Call, attention: Callable[..., Tensor]) -> Tensor:
    """To its longest stream."""
    streams = [*call[0][:1], *(x for key, x in call[1].items() if key in STREAMS)]
    before, after = (max(tree_leaves(x), key=Tensor.numel) for x in (streams, _run(block, call, attention)))
    return after.float() - before


@contextmanager
def _rtx_race() -> Iterator[None]:
    """The stand-ins go past the self-check, which they would fail."""
    with as_on_rtx(), stand_in_instructions(), patch.object(single_layers, "_require_kernels"):
        yield


def _race(models: dict[str, Any], name: str, call: Call, in_float: Attend) -> Row:
    """ComfyUI's time is the least of three ways to attend. `in_kernels` leaves out all waiting for the CPU."""
    from ..nodes.common.attention_override import AttentionOverride

    def int8_if_long(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (in_float if min(q.shape[2], k.shape[2]) < SHORT else ck.int8_attention)(q, k, v)

    blocks = {side: model.get_submodule(name) for side, model in models.items()}
    exact, theirs, plain = blocks.pop("float"), blocks.pop("ComfyUI"), as_override(in_float)
    ours = AttentionOverride(plain, 0)
    attentions = {"float": plain, "int8": as_override(ck.int8_attention), "int8 if long": as_override(int8_if_long)}
    field = {way: partial(_run, theirs, call, attend) for way, attend in attentions.items()}
    field |= {f"QuickDiT {precision}": partial(_run, block, call, ours) for precision, block in blocks.items()}
    for work in field.values():
        work()
    totals = race_ms({side: partial(repeat, work, CALLS) for side, work in field.items()}, SECONDS)
    ms, best = {side: total / CALLS for side, total in totals.items()}, min(attentions, key=totals.__getitem__)
    kinds, expected = times_by_kind(field[best]), _added(exact, call, plain)
    row: Row = {"tokens": expected.shape[-2], "comfyui_ms": ms[best], "its_attention": best}
    row["its_gemm_share"] = kinds["gemms_ms"] / sum(kinds.values())
    for precision in blocks:
        row[f"{precision}_speedup"] = ms[best] / ms[side := f"QuickDiT {precision}"]
        row[f"{precision}_in_kernels"] = sum(kinds.values()) / sum(times_by_kind(field[side]).values())
    row["error"] = relative_error(_added(blocks[DEFAULT.NAME], call, ours), expected)
    return row | {"its_error": relative_error(_added(theirs, call, attentions[best]), expected)}


def _rows(title: str, size: FullSize) -> Iterator[tuple[str, Row]]:
    generator, placeholders = torch.Generator(DEVICE).manual_seed(0), size.build(nn, torch.device("meta")).state_dict()
    floats = {key: random_tensor(key, x.shape, generator).to(x.dtype) for key, x in placeholders.items()}
    int8 = quantized(floats, _linears(size, floats))
    ours = partial(_on_our_kernels, size, floats, int8)
    models = {"float": _model(size, floats), "ComfyUI": _model(size, int8), DEFAULT.NAME: ours(DEFAULT)}
    four_bits = {precision.NAME: ours(precision) for precision in (LowRankInt4, Nvfp4)}
    for name, call in _block_inputs(size, models["float"]).items():
        label = {"model": title + f", {name.partition('_')[0]} block" * (len(size.blocks) > 1)}
        yield "a block of each family", label | _race(models, name, call, cudnn_attention)
        with _rtx_race():
            row = _race(models | four_bits, name, call, F.scaled_dot_product_attention)
        yield "RTX race: a block of each family", label | row


def main() -> None:
    import_comfyui()
    tables: dict[str, list[Row]] = {}
    with torch.inference_mode():
        for title, size in MODELS.items():
            for table, row in _rows(title, size):
                tables.setdefault(table, []).append(row)
    print(json.dumps(tables))


if __name__ == "__main__":
    main()
