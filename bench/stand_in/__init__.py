"""The 4-bit precisions with INT8's instruction in place of their own, which an H100 lacks. Their results are wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import torch

from ...engine.doctor.race import OURS, Entry
from ...engine.formats import LowRankInt4, Nvfp4
from ...engine.qwen_image21.benchmark.random_model import DTYPE, model_of, random_layers
from ...engine.qwen_image21.config import Config
from ...engine.selection import Selection
from ...kernels.gpu import TUNINGS
from ...kernels.operations import fused
from ...tests.support.emulated_nvfp4 import EMULATED, with_instruction

STAND_IN = f"{OURS}, as a stand-in"
stand_in_instructions = partial(with_instruction, Path(__file__).with_name(EMULATED.name))


@contextmanager
def stand_ins(config: Config, device: torch.device) -> Iterator[list[Entry]]:
    """They go past the self-check, which they would fail."""
    layers = {name: weight.to(DTYPE) for name, weight in random_layers(config, device)}
    with stand_in_instructions():
        yield [
            Entry(
                kind.NAME,
                STAND_IN,
                cache(partial(model_of, layers, config, 1, Selection(kind, "8bit", "", []), fused(TUNINGS[n]))),
            )
            for kind, n in ((LowRankInt4, 86), (Nvfp4, 120))
        ]
