"""A LoRA's tensors, as diffusers' loader hands them over, checked and turned into edits of the weights."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from peft.utils.other import get_pattern_key
from torch import Tensor

from ..engine.log import logger, some
from ..engine.qwen_image21.config import Config, halves_of

# diffusers' conversion puts `transformer.` even before a key that has it.
_KEY = re.compile(r"(?:transformer\.)*(?P<layer>.+)\.lora[._](?:(?P<down>A|down)|B|up)\.weight")


@dataclass(frozen=True, eq=False)
class Factors:
    layer: str  # the engine's, whose MLP is fused
    first_row: int
    down: Tensor  # [rank, K], on the CPU
    up: Tensor  # [N, rank]
    scale: float  # from its alpha


Lora = list[Factors]


@dataclass(frozen=True)
class Merge:
    terms: tuple[tuple[Factors, float], ...]  # each with its strength

    def __call__(self, weight: Tensor) -> Tensor:
        for factors, strength in self.terms:
            rows = weight[factors.first_row :][: len(factors.up)]
            rows.addmm_(factors.up.to(weight), factors.down.to(weight), alpha=factors.scale * strength)
        return weight


def edits_of(loras: Iterable[tuple[Lora, float]]) -> dict[str, Merge]:
    terms: dict[str, list[tuple[Factors, float]]] = {}
    for lora, strength in loras:
        for factors in lora if strength else []:  # merging nothing would still round a quantized file again
            terms.setdefault(factors.layer, []).append((factors, strength))
    return {layer: Merge(tuple(listed)) for layer, listed in terms.items()}


def _scale(settings: Mapping[str, Any], layer: str, rank: int) -> float:
    """By PEFT's settings in the file's header. An alpha that is a tensor is already in the factors."""
    alphas = settings.get("alpha_pattern") or {}
    alpha = alphas.get(get_pattern_key(alphas, layer), settings.get("lora_alpha", rank))
    if not isinstance(alpha, int | float) or not math.isfinite(alpha):
        raise _misfit(f"its header gives {layer} the alpha {alpha!r}")
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _place(layer: str, config: Config) -> tuple[str, int]:
    """The engine's layer that holds it, and its first row there."""
    fused = f"{layer.rpartition('.')[0]}.gate_up"
    return (fused, halves_of(fused).index(layer) * config.hidden) if layer in halves_of(fused) else (layer, 0)


def _misfit(problem: str) -> ValueError:
    return ValueError(f"QuickDiT cannot apply this LoRA: {problem}.")


def read_lora(tensors: Mapping[str, Tensor], header: Mapping[str, Any] | None, config: Config) -> Lora:
    shapes = config.fused(False).layer_shapes() | config.fused().layer_shapes()
    # Without dots, since diffusers splits Kohya's names in the wrong places, as in `gate.layer`.
    linears = {layer.replace(".", "_"): layer for layer, shape in shapes.items() if len(shape) == 2}
    if of_encoder := [key for key in tensors if key.startswith("text_encoder.")]:
        logger.warning(f"QuickDiT leaves out this LoRA's {some(of_encoder)}: the text encoder takes no LoRA.")

    found: dict[str, dict[str, Tensor]] = {}
    unknown = []
    for key in (key for key in tensors if key not in of_encoder):
        if not (match := _KEY.fullmatch(key)) or not (layer := linears.get(match["layer"].replace(".", "_"))):
            unknown.append(key)
        elif (half := "lora_A" if match["down"] else "lora_B") in found.setdefault(layer, {}):
            raise _misfit(f"it has the {half} of {layer} twice, once as {key}")
        else:
            found[layer][half] = tensors[key].detach().to("cpu", copy=True)  # its file may change
    if unknown:
        raise _misfit(f"{some(unknown)} is no plain LoRA weight of a linear layer of Qwen-Image-2.1")
    if not found:
        raise _misfit("it has no weights for the transformer")

    settings = {name.removeprefix("transformer."): value for name, value in (header or {}).items()}
    lora = []
    for layer, pair in found.items():
        if len(pair) < 2:
            raise _misfit(f"{layer} has only its {some(pair)}")
        down, up, (n, k) = pair["lora_A"], pair["lora_B"], shapes[layer]
        if down.shape[1:] != (k,) or up.shape != (n, len(down)) or not len(down):
            raise _misfit(f"{layer} is {[n, k]}, but its factors are {list(up.shape)} and {list(down.shape)}")
        if not (down.float().isfinite().all() and up.float().isfinite().all()):
            raise _misfit(f"its {layer} holds NaN or infinity")
        lora.append(Factors(*_place(layer, config), down, up, _scale(settings, layer, len(down))))
    return lora
