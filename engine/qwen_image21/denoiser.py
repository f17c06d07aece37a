"""The model for one batch row: prefill its prefix once, then step its target against that."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.gpu import running_on
from ...kernels.operations import Operations, operations_for
from ..non_finite import AfterBlock, all_finite, raise_with_cause
from ..residency import Residency
from .attention import StoredRun, attend_from_target, attend_within_prefix, store_run
from .block import project_heads, run_block_
from .config import Config
from .ends import Ends
from .inputs import Prompt
from .layout import Size, lay_out, rope_table

OnBlock = Callable[[], None]  # called after each block; it may raise to interrupt


class RowPrefix(NamedTuple):
    runs: list[StoredRun]  # each block's keys and values; none if the prefix has no tokens
    target: Size
    target_rope: Tensor  # [h * w, D / 2, 2]


class Denoiser:
    def __init__(self, config: Config, weights: Residency, precision: str, attention: str, dtype: torch.dtype) -> None:
        """`weights` holds the ends, then each block."""
        self.config, self.weights = config, weights
        self.precision, self.attention, self.dtype = precision, attention, dtype
        self.ops = operations_for(weights.device)

    @property
    def device(self) -> torch.device:
        return self.weights.device

    def move_to(self, device: torch.device) -> None:
        if device != self.device:
            self.ops = operations_for(device)
            self.weights.move_to(device)

    def describe(self) -> str:
        place = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else f"the {self.device.type}"
        return f"precision {self.precision}, attention {self.attention}, {self.ops.name} on {place}"

    def prefill(self, prompt: Prompt, on_block: OnBlock) -> RowPrefix:
        with running_on(self.device):
            prefix = self._prefill(prompt, self.ops, lambda _: on_block())
            if not all_finite(prefix.runs):
                references = {f"references[{i}]": reference for i, reference in enumerate(prompt.references)}
                inputs = {"context": prompt.context[prompt.mask], **references}
                raise_with_cause("prefill", inputs, self.ops, partial(self._prefill, prompt))
        return prefix

    def step(self, prefix: RowPrefix, latent: Tensor, sigma: Tensor, on_block: OnBlock) -> Tensor:
        """latent [channels, h, w] at a scalar noise level -> its velocity."""
        with running_on(self.device):
            velocity = self._step(prefix, latent, sigma, self.ops, lambda _: on_block())
            if not all_finite(velocity):
                repeat = partial(self._step, prefix, latent, sigma)
                stage = f"the step at sigma {sigma.item():.4g}"
                raise_with_cause(stage, {"latent": latent, "sigma": sigma}, self.ops, repeat)
        return velocity

    def _prefill(self, prompt: Prompt, ops: Operations, after_block: AfterBlock) -> RowPrefix:
        sizes = [(reference.shape[1], reference.shape[2]) for reference in prompt.references]
        segments, target_positions = lay_out(prompt.mask, sizes, prompt.slots, prompt.target)
        prefix = RowPrefix([], prompt.target, rope_table(target_positions, self.device))
        if not segments:
            return prefix

        ends: Ends = self.weights.fetch(0)
        x = torch.cat(
            [
                ends.embed_text(prompt.context[segment.text].to(self.device, self.dtype))
                if segment.reference is None
                else ends.embed_image(prompt.references[segment.reference].to(self.device, self.dtype))
                for segment in segments
            ]
        )
        rope = rope_table(torch.cat([segment.positions for segment in segments]), self.device)
        spans = [(slice(None), ends.modulate(torch.zeros((), device=self.device))[0])]

        def store_and_attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            prefix.runs.append(store_run(ops, self.attention, k, v))
            return attend_within_prefix(segments, q, k, v)

        for block in range(1, self.config.blocks):
            run_block_(ops, x, self.weights.fetch(block), spans, rope, store_and_attend)
            after_block(x)
        # Nothing reads the prefix's output, so the last block stops at its keys and values.
        _, k, v = project_heads(ops, x, self.weights.fetch(self.config.blocks), spans, rope)
        prefix.runs.append(store_run(ops, self.attention, k, v))
        after_block(x)
        return prefix

    def _step(
        self, prefix: RowPrefix, latent: Tensor, sigma: Tensor, ops: Operations, after_block: AfterBlock
    ) -> Tensor:
        ends: Ends = self.weights.fetch(0)
        x = ends.embed_image(latent.to(self.device, self.dtype))
        modulation, final_scale = ends.modulate(sigma.to(self.device, torch.float32))
        for block in range(self.config.blocks):
            attend = partial(attend_from_target, ops, self.attention, prefix.runs[block] if prefix.runs else None)
            run_block_(ops, x, self.weights.fetch(1 + block), [(slice(None), modulation)], prefix.target_rope, attend)
            after_block(x)
        return ends.velocity(x, final_scale, prefix.target)
