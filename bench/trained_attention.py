"""8-bit attention's error on the q, k and v of trained models, beside comfy-kitchen's."""

import statistics
from collections.abc import Mapping, Sequence
from itertools import chain
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

import comfy_kitchen as ck
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from skimage.data import astronaut
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from ..engine.doctor.tables import Row
from ..kernels import quantized_attention
from ..tests.support.measures import relative_error

VISION, LANGUAGE = "facebook/dinov2-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
SIDE, TOKENS, QUERIES = 896, 4096, 512
Heads = tuple[Tensor, Tensor, Tensor]  # q [1, 1, Sq, D], k and v [1, 1, S, D], in bf16


def _inputs(name: str) -> dict[str, Tensor]:
    if name == LANGUAGE:
        text = " ".join(" ".join(topics.values()).split())  # Python's reference manual
        return AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", truncation=True, max_length=TOKENS)
    pixels = torch.tensor(np.array(Image.fromarray(astronaut()).resize((SIDE, SIDE)))) / 255  # NASA's, public domain
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])  # ImageNet's
    return {"pixel_values": ((pixels - mean) / deviation).permute(2, 0, 1)[None]}


def heads_of(name: str) -> list[Heads]:
    """One head of keys from each layer, in rotation, with some of the queries that share it. It runs on the CPU.

    The language model's are its last, for which its causal mask hides little. Here they see every key.
    """
    found: list[Heads] = []
    sdpa = F.scaled_dot_product_attention

    def watched(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        head, sharing = len(found) % k.shape[1], q.shape[1] // k.shape[1]
        rows = slice(-QUERIES, None) if name == LANGUAGE else slice(None, None, q.shape[2] // QUERIES)
        queries = q[0, head * sharing : (head + 1) * sharing, rows].flatten(0, 1)
        q_head, k_head, v_head = (x[None, None].bfloat16().contiguous() for x in (queries, k[0, head], v[0, head]))
        found.append((q_head, k_head, v_head))
        return sdpa(q, k, v, *args, **kwargs)

    model = AutoModel.from_pretrained(name, attn_implementation="sdpa").float()
    with patch.object(F, "scaled_dot_product_attention", watched), torch.no_grad():
        model(**_inputs(name))
    return found


def errors(models: Mapping[str, Sequence[Heads]], device: torch.device) -> list[Row]:
    """Against fp64. `to_peer` is the ratio of the means, and `mean_ratio` the mean of the layers' ratios."""
    pairs: dict[str, list[tuple[float, float]]] = {name: [] for name in models}
    for name, layers in models.items():
        for heads in layers:
            q, k, v = (x.to(device) for x in heads)
            expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double())
            ours, theirs = (relative_error(f(q, k, v), expected) for f in (quantized_attention, ck.int8_attention))
            pairs[name].append((ours, theirs))
    rows = []
    for name, listed in (pairs | {"both": list(chain(*pairs.values()))}).items():
        ours, theirs = map(statistics.fmean, zip(*listed, strict=True))
        ratios = {"to_peer": ours / theirs, "mean_ratio": statistics.fmean(a / b for a, b in listed)}
        rows.append({"model": name, "layers": len(listed), "error": ours, "peer_error": theirs, **ratios})
    return rows


def on_trained_models(device: torch.device) -> list[Row]:
    return errors({name: heads_of(name) for name in (VISION, LANGUAGE)}, device)
