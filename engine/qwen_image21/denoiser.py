"""The model for one batch row: prefill its prefix once, then step its target against that."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.gpu import name_of, running_on
from ...kernels.operations import FUSED, Operations, operations_for
from ..memory.offloading import Shelf
from ..memory.weights import Residency
from ..non_finite import AfterBlock, all_finite, finite_flag, raise_with_cause
from ..selection import Choices, Path, missing_triton, proven_path
from . import memory
from .attention import Attending, StoredRun, attend_from_target, attend_within_prefix, store_run
from .block import project_heads, run_block_
from .config import Config
from .inputs import Prompt
from .layout import Size, rope_table
from .outer_layers import Ends
from .projections import Projections

OnBlock = Callable[[], None]  # called after each block; it may raise to interrupt


class RowPrefix(NamedTuple):
    runs: Shelf  # each block's keys and values; none if the prefix has no tokens
    target: Size
    target_rope: Tensor  # [h * w, D / 2, 2]


class Denoiser:
    def __init__(self, config: Config, weights: Residency, ops: Operations, path: Path, dtype: torch.dtype) -> None:
        """`weights` holds the ends, then each block."""
        self.config, self.weights, self.ops, self.path, self.dtype = config, weights, ops, path, dtype

    @property
    def device(self) -> torch.device:
        return self.weights.device

    def move_to(self, device: torch.device) -> None:
        if device == self.device:
            return
        ops, wanted = operations_for(device), Choices(self.path.precision, self.path.attention)
        if wanted.precision == "mxfp8" and ops.tuning != self.ops.tuning:
            raise ValueError(f"this mxfp8 model is laid out for {name_of(self.device)}. Load it again for {device}")
        proven_path(wanted, None, ops, device, self.dtype, self.config.uses, has_rope=True)
        self.ops = ops
        self.weights.move_to(device)

    def describe(self, attention: str) -> str:
        return f"precision {self.path.precision}, attention {attention}, {self.ops.name} on {name_of(self.device)}"

    def working_bytes(self, tokens: int, attention: str) -> int:
        """What a pass over that many tokens needs of VRAM, besides the weights and prefixes."""
        fused = self.ops.name == FUSED and not missing_triton(self.path.precision, self.ops)
        path = self.path.precision, fused, attention
        return memory.activation_bytes(self.config, tokens, *path, self.dtype) + memory.SLACK

    def run_sizes(self, tokens: int, attention: str) -> list[int]:
        return memory.run_sizes(self.config, tokens, attention, self.dtype)

    def empty_prefix(self, prompt: Prompt, attention: str) -> Shelf:
        return Shelf(self.run_sizes(prompt.tokens, attention), self.device, self.weights.ram)

    def target_rope(self, prompt: Prompt) -> Tensor:
        return rope_table(prompt.lay_out()[1], self.device)

    def prefill(self, prompt: Prompt, attending: Attending, runs: Shelf, on_block: OnBlock) -> None:
        """Fills `runs`, from `empty_prefix`."""
        flags: list[Tensor] = []

        def keep(block: int, run: StoredRun) -> None:
            flags.append(finite_flag(run))
            runs.put(block, run)

        def repeat(ops: Operations, after_block: AfterBlock) -> list[Tensor]:
            flags.clear()
            self._prefill(prompt, attending, keep, ops, after_block)
            return flags

        with running_on(self.device):
            if prompt.tokens and not all_finite(torch.stack(repeat(self.ops, lambda _: on_block()))):
                references = {f"references[{i}]": reference for i, reference in enumerate(prompt.references)}
                raise_with_cause("prefill", {"context": prompt.context[prompt.mask], **references}, self.ops, repeat)

    def step(self, prefix: RowPrefix, latent: Tensor, sigma: Tensor, attending: Attending, on_block: OnBlock) -> Tensor:
        """latent [channels, h, w] at a scalar noise level -> its velocity."""
        repeat = partial(self._step, prefix, latent, sigma, attending)
        with running_on(self.device):
            if not all_finite(velocity := repeat(self.ops, lambda _: on_block())):
                stage = f"the step at sigma {sigma.item():.4g}"
                raise_with_cause(stage, {"latent": latent, "sigma": sigma}, self.ops, repeat)
        return velocity

    def _prefill(
        self,
        prompt: Prompt,
        attending: Attending,
        keep: Callable[[int, StoredRun], None],
        ops: Operations,
        after_block: AfterBlock,
    ) -> None:
        segments, ends = prompt.lay_out()[0], self.weights.fetch(0)
        x = torch.cat(ends.embed_prefix(prompt, segments))
        rope = rope_table(torch.cat([segment.positions for segment in segments]), self.device)
        spans = [(slice(None), ends.modulate(ends.embed_time(torch.zeros(())))[0])]

        def store_and_attend(block: int, projections: Projections) -> Tensor:
            q, k, v = projections.as_floats_(ops)
            keep(block, store_run(ops, attending, k, v))
            return attend_within_prefix(ops, attending, segments, block, q, k, v)

        with self.weights.in_turn(1) as blocks:
            for block, weights in enumerate(blocks):
                if block < self.config.blocks - 1:
                    run_block_(ops, x, weights, spans, rope, partial(store_and_attend, block))
                else:  # nothing reads the prefix's output, so the last block stops at its keys and values
                    _, k, v = project_heads(ops, x, weights, spans, rope).as_floats_(ops)
                    keep(block, store_run(ops, attending, k, v))
                after_block(x)

    def _step(
        self,
        prefix: RowPrefix,
        latent: Tensor,
        sigma: Tensor,
        attending: Attending,
        ops: Operations,
        after_block: AfterBlock,
    ) -> Tensor:
        ends: Ends = self.weights.fetch(0)
        with self.weights.in_turn(1) as blocks, prefix.runs.in_turn() as runs:
            x, (modulation, final_scale) = ends.embed_image(latent), ends.modulate(ends.embed_time(sigma))
            for block, weights in enumerate(blocks):
                attend = partial(attend_from_target, ops, attending, next(runs, None), block)
                run_block_(ops, x, weights, [(slice(None), modulation)], prefix.target_rope, attend)
                after_block(x)
        return ends.velocity(x, final_scale, prefix.target)
