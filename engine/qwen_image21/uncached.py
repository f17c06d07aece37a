"""Prefix and target as one sequence, anew on each step: for hooks, which see all of it, and for no cache at all.

Left alone by hooks, it gives the bits of prefill and step.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ...kernels.gpu import running_on
from ..non_finite import all_finite
from .attention import Attending, attend_from_target, attend_within_prefix, stored_keys
from .block import BlockWeights, finish_block_, project_heads
from .denoiser import Denoiser, OnBlock
from .inputs import Prompt
from .layout import rope_table
from .projections import Projections

Block = Callable[[Tensor, Tensor], Tensor]  # x [B, N, width], which it may overwrite, and rope [B or 1, N, D / 2, 2]


class WholeSequence:
    """Of a batch whose prompts have one layout. A subclass steps in after the input, and in each block.

    `attending_of` is asked about a batch row for every call, since a hook may change it from block to block.
    """

    def __init__(
        self, denoiser: Denoiser, prompts: Sequence[Prompt], sigmas: Tensor, attending_of: Callable[[int], Attending]
    ) -> None:
        self._denoiser, self._prompts, self._attending_of = denoiser, prompts, attending_of
        self._segments, self._target_positions = prompts[0].lay_out()
        self.prefix_length = prompts[0].tokens
        with running_on(denoiser.device):
            outer = denoiser.layers.outer()  # not kept, so that an eviction by a hook frees it
            # The last is the prefix's.
            self.times = [outer.embed_time(sigma) for sigma in [*sigmas, 0.0]]
            self.modulations, self._final_scales = zip(*map(outer.modulate, self.times), strict=True)

    def after_input(self, x: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        return x, rope

    def around_block(self, index: int, block: Block, x: Tensor, rope: Tensor) -> Tensor:
        return block(x, rope)

    def before_attention(self, projected: Iterator[Projections]) -> Iterator[Projections]:
        """Of each batch row, computed when it is asked for."""
        return projected

    def attend(self, row: int, block: int, projections: Projections) -> Tensor:
        """For one batch row."""
        ops, attending = self._denoiser.ops, self._denoiser.in_block(self._attending_of(row), block)
        prefix = projections.of_rows(slice(self.prefix_length)).as_floats_(ops)
        keys = stored_keys(ops, attending, *prefix[1:]) if self.prefix_length else None
        attended = attend_from_target(ops, attending, keys, block, projections.of_rows(slice(self.prefix_length, None)))
        del keys
        return torch.cat([attend_within_prefix(ops, attending, self._segments, block, *prefix), attended])

    def _block(self, index: int, weights: BlockWeights, x: Tensor, rope: Tensor) -> Tensor:
        ops, x, prefix = self._denoiser.ops, x.to(self._denoiser.dtype).contiguous(), self.prefix_length
        spans = [[(slice(0, prefix), self.modulations[-1]), (slice(prefix, None), own)] for own in self.modulations]
        rows = range(len(x))
        projected = self.before_attention(
            project_heads(ops, x[i], weights, spans[i], rope[i % len(rope)]) for i in rows
        )
        for row in rows:
            finish_block_(ops, x[row], weights, spans[row], self.attend(row, index, next(projected)))
        return x

    def _embed(self, prompt: Prompt, latent: Tensor) -> Tensor:
        outer = self._denoiser.layers.outer()
        return torch.cat([*outer.embed_prefix(prompt, self._segments), outer.embed_image(latent)])

    def velocity(self, latents: Tensor, on_block: OnBlock) -> Tensor:
        """latents [B, channels, h, w] -> their velocities."""
        layers, device, target = self._denoiser.layers, self._denoiser.device, self._prompts[0].target
        with running_on(device), layers.blocks() as blocks:
            positions = [segment.positions for segment in self._segments] + [self._target_positions]
            x, rope = self.after_input(
                torch.stack(list(map(self._embed, self._prompts, latents))),
                rope_table(torch.cat(positions), device)[None],
            )
            for index, weights in enumerate(blocks):
                x = self.around_block(index, partial(self._block, index, weights), x, rope)
                on_block()
            rows = zip(x[:, self.prefix_length :].to(self._denoiser.dtype), self._final_scales, strict=False)
            velocity = torch.stack([layers.outer().velocity(stream, scale, target) for stream, scale in rows])
        if not all_finite(velocity):
            raise FloatingPointError(
                "A step gave NaN or infinity. To learn where, remove any model patches and turn the prompt cache on."
            )
        return velocity
