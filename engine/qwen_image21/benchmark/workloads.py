"""The jobs that are measured."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..config import Config
from ..inputs import Prompt, split_prompts

SIGMA = 0.5  # it and 1000 times it are exact in bf16, so every dtype sees the same timestep


class Workload(NamedTuple):
    name: str
    side: int  # of the latent, which is 1/16 of the picture's
    references: int  # of the same size
    text: int = 120


WORKLOADS = [Workload("1024²", 64, 0), Workload("1024² + 2 references", 64, 2), Workload("2048²", 128, 0)]


class Job:
    """A workload's seeded inputs, for anything with `prefill` and `step`."""

    def __init__(self, workload: Workload, config: Config, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(1)

        def randn(*shape: int) -> Tensor:
            return torch.randn(1, *shape, generator=generator).to(device, torch.bfloat16)

        self.name, self._target = workload.name, (workload.side, workload.side)
        self._context = randn(workload.text, config.context_dim)
        self.latent, *self._references = (randn(config.channels, *self._target) for _ in range(1 + workload.references))
        self._slots = [4 + 6 * index for index in range(workload.references)]
        self.sigma = torch.tensor([SIGMA], device=device)

    def prompt(self, config: Config) -> Prompt:
        """In new tensors, as ComfyUI sends it on each step."""
        references = [reference.clone() for reference in self._references]
        return split_prompts(config, self._context.clone(), self._target, references, self._slots, None)[0]

    def prefill(self, model: Any) -> Any:
        return model.prefill(self._context, self._target, self._references, self._slots)

    def step(self, model: Any, prefix: Any) -> Tensor:
        return model.step(prefix, self.latent, self.sigma)

    def run(self, model: Any) -> Tensor:
        return self.step(model, self.prefill(model))
