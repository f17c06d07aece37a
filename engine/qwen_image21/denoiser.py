"""The model for one batch row: prefill its prefix once, then step its target against that."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.gemm import Epilogue
from ...kernels.gpu import name_of, running_on
from ...kernels.operations import FUSED, Operations, operations_for
from ...kernels.selfcheck import Use, require
from ..log import some
from ..memory.offloading import OffloadedBlocks
from ..memory.weights import OffloadedWeights
from ..non_finite import AfterBlock, all_finite, finite_flag, raise_with_cause
from ..selection import Choices, Selection, checked_selection
from . import memory
from .attention import Attending, StoredKeys, attend_from_target, attend_within_prefix, stored_keys
from .block import project_heads, run_block_
from .config import Config
from .inputs import Prompt
from .layout import Size, rope_table
from .named_layers import NamedLayers
from .projections import Projections

OnBlock = Callable[[], None]  # called after each block; it may raise to interrupt


class RowPrefix(NamedTuple):
    key_segments: OffloadedBlocks  # each block's keys and values; none if the prefix has no tokens
    target: Size
    target_rope: Tensor  # [h * w, D / 2, 2]


class Denoiser:
    def __init__(
        self, config: Config, weights: OffloadedWeights, ops: Operations, selection: Selection, dtype: torch.dtype
    ) -> None:
        """`weights` holds the outer layers, then each block."""
        self.config, self.weights, self.ops, self.selection, self.dtype = config, weights, ops, selection, dtype
        self.layers, self.expects_calls = NamedLayers(config, weights), False
        self.rounds_sigma_twice = True

    @property
    def device(self) -> torch.device:
        return self.weights.device

    def move_to(self, device: torch.device) -> None:
        if device == self.device:
            return
        ops, wanted = operations_for(device), self.selection
        if wanted.precision.DEPENDS_ON_GPU and ops.tuning != self.ops.tuning:
            raise ValueError(f"This model was prepared for {name_of(self.device)}. Load it again for {device}.")
        checked_selection(
            Choices(wanted.precision.NAME, wanted.attention),
            None,
            ops,
            device,
            self.dtype,
            self.config.uses,
            has_rope=True,
        )
        self.ops = ops
        self.weights.move_to(device)

    def describe(self, attention: str) -> str:
        precision = self.selection.precision.NAME
        if attention == "8bit" and self.config.exact_blocks:
            attention += f" (exact in block {some(sorted(self.config.exact_blocks))}, as the file asks)"
        return f"precision {precision}, attention {attention}, {self.ops.name} on {name_of(self.device)}"

    def working_bytes(self, tokens: int, attention: str) -> int:
        """What a pass over that many tokens needs of VRAM, besides the weights and prefixes."""
        precision = self.selection.precision
        fused = self.ops.name == FUSED and not self.ops.missing_triton(precision.kernels(self.ops.tuning))
        for_calls = memory.bytes_for_calls(self.config, tokens, self.dtype) * self.expects_calls
        return (
            memory.activation_bytes(self.config, tokens, precision, fused, attention, self.dtype)
            + for_calls
            + memory.SLACK
        )

    def key_segment_sizes(self, tokens: int, attention: str) -> list[int]:
        return memory.key_segment_sizes(self.config, tokens, attention, self.dtype)

    def in_block(self, attending: Attending, block: int) -> Attending:
        return attending._replace(kind="exact") if block in self.config.exact_blocks else attending

    def require_plain_products(self) -> None:
        """For `layers`, which run without their epilogues."""
        uses = [Use(Epilogue.STORE, width) for width in (self.config.width, self.config.hidden)]
        for check in self.selection.precision.checks(self.ops.tuning, self.dtype, uses):
            require(self.ops, self.device, check)

    def empty_prefix(self, prompt: Prompt, attention: str) -> OffloadedBlocks:
        return OffloadedBlocks(self.key_segment_sizes(prompt.tokens, attention), self.device, self.weights.ram)

    def target_rope(self, prompt: Prompt) -> Tensor:
        return rope_table(prompt.lay_out()[1], self.device)

    def prefill(self, prompt: Prompt, attending: Attending, key_segments: OffloadedBlocks, on_block: OnBlock) -> None:
        """Fills `key_segments`, from `empty_prefix`."""
        flags: list[Tensor] = []

        def keep(block: int, keys: StoredKeys) -> None:
            flags.append(finite_flag(keys))
            key_segments.put(block, keys)

        def repeat(ops: Operations, after_block: AfterBlock) -> list[Tensor]:
            flags.clear()
            self._prefill(prompt, attending, keep, ops, after_block)
            return flags

        with running_on(self.device):
            if prompt.tokens and not all_finite(torch.stack(repeat(self.ops, lambda _: on_block()))):
                references = {f"references[{i}]": reference for i, reference in enumerate(prompt.references)}
                inputs = {"context": prompt.context[prompt.mask], **references}
                raise_with_cause("Computing the prompt cache", inputs, self.ops, repeat)

    def step(self, prefix: RowPrefix, latent: Tensor, sigma: Tensor, attending: Attending, on_block: OnBlock) -> Tensor:
        """latent [channels, h, w] at a scalar noise level -> its velocity."""
        repeat = partial(self._step, prefix, latent, sigma, attending)
        with running_on(self.device):
            if not all_finite(velocity := repeat(self.ops, lambda _: on_block())):
                stage = f"The step at sigma {sigma.item():.4g}"
                raise_with_cause(stage, {"latent": latent, "sigma": sigma}, self.ops, repeat)
        return velocity

    def _prefill(
        self,
        prompt: Prompt,
        attending: Attending,
        keep: Callable[[int, StoredKeys], None],
        ops: Operations,
        after_block: AfterBlock,
    ) -> None:
        segments, outer = prompt.lay_out()[0], self.layers.outer()
        x = torch.cat(outer.embed_prefix(prompt, segments))
        rope = rope_table(torch.cat([segment.positions for segment in segments]), self.device)
        spans = [(slice(None), outer.modulate(outer.embed_time(0.0))[0])]

        def store_and_attend(block: int, projections: Projections) -> Tensor:
            q, k, v = projections.as_floats_(ops)
            keep(block, stored_keys(ops, self.in_block(attending, block), k, v))
            return attend_within_prefix(ops, self.in_block(attending, block), segments, block, q, k, v)

        with self.layers.blocks() as blocks:
            for block, weights in enumerate(blocks):
                if block < self.config.blocks - 1:
                    run_block_(ops, x, weights, spans, rope, partial(store_and_attend, block))
                else:  # nothing reads the prefix's output, so the last block stops at its keys and values
                    _, k, v = project_heads(ops, x, weights, spans, rope).as_floats_(ops)
                    keep(block, stored_keys(ops, self.in_block(attending, block), k, v))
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
        outer = self.layers.outer()
        with self.layers.blocks() as blocks, prefix.key_segments.in_order() as key_segments:
            x = outer.embed_image(latent)
            modulation, final_scale = outer.modulate(outer.embed_time(sigma, self.rounds_sigma_twice))
            for block, weights in enumerate(blocks):
                attend = partial(
                    attend_from_target, ops, self.in_block(attending, block), next(key_segments, None), block
                )
                run_block_(ops, x, weights, [(slice(None), modulation)], prefix.target_rope, attend)
                after_block(x)
        return outer.velocity(x, final_scale, prefix.target)
