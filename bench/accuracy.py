"""Each precision's error on GPT-2's trained weights and real activations, beside comfy-kitchen's. On the CPU."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from ..engine.doctor.tables import Row
from ..engine.formats import QUANTIZED
from ..engine.formats.precision import Precision
from ..engine.qwen_image21.benchmark.stock import QUANTIZED_INPUTS, as_kitchens
from ..engine.single_layers import quantized_linear
from ..tests.support.measures import relative_error

MODEL, TOKENS = "openai-community/gpt2", 256
TEXT = Path(__file__).parents[1] / "LICENSE"


def _layers() -> Iterator[tuple[Tensor, Tensor]]:
    """The input [T, K] and the weight [N, K] of each of its 48 block linears."""
    model, seen = AutoModelForCausalLM.from_pretrained(MODEL), []
    for module in model.modules():
        if isinstance(module, Conv1D):
            module.register_forward_pre_hook(lambda layer, x: seen.append((x[0][0], layer.weight.T.contiguous())))
    text = " ".join(TEXT.read_text(encoding="utf-8").split())
    model(**AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", truncation=True, max_length=TOKENS))
    return iter(seen)


def _kitchens(x: Tensor, weight: Tensor, precision: Precision) -> Tensor:
    if precision.KITCHEN_LAYOUT[0] in QUANTIZED_INPUTS:
        return F.linear(*(as_kitchens(y, precision).dequantize() for y in (x, weight)))
    return F.linear(x, as_kitchens(weight, precision))


@torch.no_grad()
def on_gpt2() -> list[Row]:
    errors: dict[str, list[tuple[float, float]]] = {precision: [] for precision in QUANTIZED}
    for x, weight in _layers():
        expected = F.linear(x, weight)
        for precision, kind in QUANTIZED.items():
            ours, theirs = quantized_linear(x, kind.quantize(weight), None), _kitchens(x, weight, kind)
            errors[precision].append((relative_error(ours, expected), relative_error(theirs, expected)))
    rows = []
    for precision, pairs in errors.items():
        ours_mean, their_mean = map(statistics.fmean, zip(*pairs, strict=True))
        figures = {"error": ours_mean, "peer_error": their_mean, "to_peer": ours_mean / their_mean}
        worst = {"worst_layer_to_peer": max(ours / theirs for ours, theirs in pairs)}
        rows.append({"precision": precision, "peer": QUANTIZED[precision].MARKER["format"], **figures, **worst})
    return rows
