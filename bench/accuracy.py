"""Each precision's error on GPT-2, and that of 4 bits behind outlier channels, beside comfy-kitchen's. On the CPU."""

import statistics
from collections.abc import Iterator
from itertools import product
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
WIDTHS, OUTLIERS = (4096, 5376), {"one channel x 100": (1, 100), "four channels x 50": (4, 50)}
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


def _errors(x: Tensor, weight: Tensor, precision: Precision) -> tuple[float, float]:
    """Ours, and comfy-kitchen's."""
    ours, expected = quantized_linear(x, precision.quantize(weight), None), F.linear(x, weight)
    return relative_error(ours, expected), relative_error(_kitchens(x, weight, precision), expected)


def behind_outliers() -> list[Row]:
    """Gaussian inputs and weights. The weight has many rows, or its branch would take an unfairly large share."""
    generator, rows = torch.Generator().manual_seed(0), []
    for width, (name, (count, gain)), kind in product(
        WIDTHS, OUTLIERS.items(), [QUANTIZED["int4-a4"], QUANTIZED["nvfp4"]]
    ):
        x, weight = (torch.randn(n, width, generator=generator) for n in (TOKENS, 4096))
        x[:, torch.randperm(width, generator=generator)[:count]] *= gain
        ours, theirs = _errors(x, weight, kind)
        figures = {"error": ours, "peer_error": theirs, "to_peer": ours / theirs}
        rows.append({"precision": kind.NAME, "input": name, "width": width, **figures})
    return rows


@torch.no_grad()
def on_gpt2() -> list[Row]:
    kinds = QUANTIZED | {
        f"{name}, from our file": x.for_files() for name, x in QUANTIZED.items() if x.for_files() is not x
    }
    errors: dict[str, list[tuple[float, float]]] = {precision: [] for precision in kinds}
    for x, weight in _layers():
        for precision, kind in kinds.items():
            errors[precision].append(_errors(x, weight, kind))
    rows = []
    for precision, pairs in errors.items():
        ours_mean, their_mean = map(statistics.fmean, zip(*pairs, strict=True))
        figures = {"error": ours_mean, "peer_error": their_mean, "to_peer": ours_mean / their_mean}
        worst = {"worst_layer_to_peer": max(ours / theirs for ours, theirs in pairs)}
        rows.append({"precision": precision, "peer": kinds[precision].MARKER["format"], **figures, **worst})
    return rows
