"""Prefix and target as one sequence, anew on each step: for hooks, which see all of it, and for no cache at all.

Left alone by hooks, it gives the bits of prefill and step.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ...kernels.gpu import running_on
from ..non_finite import all_finite
from .attention import Attending, attend_from_target, attend_within_prefix, stored_keys
from .block import BlockWeights, run_block_
from .denoiser import Denoiser, OnBlock
from .inputs import Prompt
from .layout import rope_table
from .outer_layers import OuterLayers
from .projections import Projections

Block = Callable[[Tensor, Tensor], Tensor]  # x [B, N, width], which it may overwrite, and rope [B or 1, N, D / 2, 2]


class WholeSequence:
    """Of a batch whose prompts have one layout. A subclass steps in through `after_input` and `around_block`.

    `attending_of` is asked about a batch row for every call, since a hook may change it from block to block.
    """

    def __init__(
        self, denoiser: Denoiser, prompts: Sequence[Prompt], sigmas: Tensor, attending_of: Callable[[int], Attending]
    ) -> None:
        self._denoiser, self._prompts, self._attending_of = denoiser, prompts, attending_of
        self._segments, self._target_positions = prompts[0].lay_out()
        self.prefix_length = prompts[0].tokens
        with running_on(denoiser.device):
            self._outer: OuterLayers = denoiser.weights.fetch(0)
            # The last is the prefix's.
            self.times = [self._outer.embed_time(sigma) for sigma in [*sigmas, torch.zeros(())]]
            self.modulations, self._final_scales = zip(*map(self._outer.modulate, self.times), strict=True)

    def after_input(self, x: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        return x, rope

    def around_block(self, index: int, block: Block, x: Tensor, rope: Tensor) -> Tensor:
        return block(x, rope)

    def attend(self, row: int, block: int, projections: Projections) -> Tensor:
        """For one batch row."""
        ops, attending = self._denoiser.ops, self._attending_of(row)
        prefix = projections.of_rows(slice(self.prefix_length)).as_floats_(ops)
        keys = stored_keys(ops, attending, *prefix[1:]) if self.prefix_length else None
        attended = attend_from_target(ops, attending, keys, block, projections.of_rows(slice(self.prefix_length, None)))
        del keys
        return torch.cat([attend_within_prefix(ops, attending, self._segments, block, *prefix), attended])

    def _block(self, index: int, weights: BlockWeights, x: Tensor, rope: Tensor) -> Tensor:
        x, prefix = x.to(self._denoiser.dtype).contiguous(), self.prefix_length
        for row, stream in enumerate(x):
            spans = [(slice(0, prefix), self.modulations[-1]), (slice(prefix, None), self.modulations[row])]
            attend = partial(self.attend, row, index)
            run_block_(self._denoiser.ops, stream, weights, spans, rope[row % len(rope)], attend)
        return x

    def _embed(self, prompt: Prompt, latent: Tensor) -> Tensor:
        return torch.cat([*self._outer.embed_prefix(prompt, self._segments), self._outer.embed_image(latent)])

    def velocity(self, latents: Tensor, on_block: OnBlock) -> Tensor:
        """latents [B, channels, h, w] -> their velocities."""
        device, target = self._denoiser.device, self._prompts[0].target
        with running_on(device), self._denoiser.weights.in_order(1) as blocks:
            positions = [segment.positions for segment in self._segments] + [self._target_positions]
            x, rope = self.after_input(
                torch.stack(list(map(self._embed, self._prompts, latents))),
                rope_table(torch.cat(positions), device)[None],
            )
            for index, weights in enumerate(blocks):
                x = self.around_block(index, partial(self._block, index, weights), x, rope)
                on_block()
            rows = zip(x[:, self.prefix_length :].to(self._denoiser.dtype), self._final_scales, strict=False)
            velocity = torch.stack([self._outer.velocity(stream, scale, target) for stream, scale in rows])
        if not all_finite(velocity):
            raise FloatingPointError(
                "A step gave NaN or infinity. To learn where, remove any model patches and turn the prompt cache on."
            )
        return velocity
