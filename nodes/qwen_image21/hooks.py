"""Gives other nodes' model patches and attention overrides what stock's module gives them."""

import inspect
from collections.abc import Container, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import comfy.ldm.modules.attention
import torch
from comfy.ldm.flux.math import apply_rope1
from torch import Tensor

from ...engine.log import some
from ...engine.qwen_image21.attention import Attending
from ...engine.qwen_image21.denoiser import Denoiser
from ...engine.qwen_image21.inputs import Prompt
from ...engine.qwen_image21.layout import as_matrices
from ...engine.qwen_image21.projections import Projections
from ...engine.qwen_image21.uncached import Block, WholeSequence
from ..common.attention_override import SLOT, AttentionOverride, LaterOverride
from ..common.messages import warn
from ..common.refusals import refuse

PATCHES = ("post_input", "single_block", "attn1_patch")  # all that stock reads, besides replacements of blocks
IGNORED = "As with ComfyUI's own loader, Qwen-Image-2.1 ignores"
Options = dict[str, Any]  # transformer_options


def has_hooks(options: Options, blocks: int) -> bool:
    """Warns of those that stock would ignore."""
    patches = [name for name, listed in options.get("patches", {}).items() if listed]
    replaced = [(kind, key) for kind, listed in options.get("patches_replace", {}).items() for key in listed]
    places = [("dit", ("single_block", index)) for index in range(blocks)] if replaced else []
    ignored = [name for name in patches if name not in PATCHES]
    ignored += [f"{kind} {key}" for kind, key in replaced if (kind, key) not in places]
    if named := ignored + ["rope_options"] * ("rope_options" in options):
        warn(f"{IGNORED} these patches, which a node made for another kind of model: {some(named)}")
    return len(patches) + len(replaced) > len(ignored)


def _options_of_row(options: Options, row: int, batch: int) -> Options:
    """As if ComfyUI had sent this row alone."""
    by_chunk = {key: options[key] for key in ("cond_or_uncond", "uuids") if options.get(key)}
    alone: Options = {key: [chunks[row * len(chunks) // batch]] for key, chunks in by_chunk.items()}
    if isinstance(sigmas := options.get("sigmas"), Tensor) and sigmas.ndim == 1:
        alone["sigmas"] = sigmas[row % len(sigmas), None]
    return options | alone


def attending_for(options: Options, attention: str, row: int, batch: int, exact_blocks: Container[int]) -> Attending:
    """An override gets every call first, and may decline to our 8 bits. Unlike stock's, its batch is always one row."""
    if (override := options.get(SLOT)) is None:
        return Attending(attention)

    def sdpa(block: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        its_options = _options_of_row(options, row, batch) | {"block_index": block}
        if attention == "8bit" and block not in exact_blocks:
            its_options[SLOT] = LaterOverride(override, AttentionOverride(None, min_tokens=1))
        flat = (x.flatten(1)[None].contiguous() for x in (q, k, v))
        out = comfy.ldm.modules.attention.optimized_attention(
            *flat, q.shape[1], mask=mask, transformer_options=its_options
        )
        return out[0].unflatten(1, q.shape[1:]).to(q.dtype).contiguous()

    return Attending("exact", sdpa, override)


class HookedSequence(WholeSequence):
    def __init__(
        self,
        denoiser: Denoiser,
        prompts: Sequence[Prompt],
        sigmas: Tensor,
        attention: str,
        latents: Tensor,
        options: Options,
    ) -> None:
        # Not through `self`: that cycle would keep the step's tensors until the next collection.
        self._in_force = in_force = [options]  # the last are those that a replacement gave to the original block
        batch, exact = len(prompts), denoiser.config.exact_blocks
        super().__init__(
            denoiser, prompts, sigmas, lambda row: attending_for(in_force[-1], attention, row, batch, exact)
        )
        self._latents, self._options = latents.to(denoiser.device, denoiser.dtype), options
        self._patches = options.get("patches", {})

    @cached_property
    def _for_replacements(self) -> dict[str, Any]:
        stacked = [torch.stack(rows)[:, None] for rows in zip(*self.modulations, strict=True)]
        mod = (*((rows[-1:], rows[:-1]) for rows in stacked), torch.zeros_like(stacked[0][:1]))
        return {"vec": torch.stack(self.times), "mod": mod, "prefix_len": self.prefix_length}

    def _sequence_of(self, returned: dict[str, Tensor], hook: str) -> Tensor:
        if returned["img"].shape != self._shape:
            refuse(f"a {hook} patch that changes the number or size of the tokens, as token merging or a KV cache does")
        return returned["img"]

    def _rope_of(self, pe: Tensor) -> Tensor:
        rope = pe[:, :, 0, :, :, 0].float().contiguous() if pe.shape[1:] == self._pe.shape[1:] else None
        if rope is None or not torch.equal(as_matrices(rope), pe.float()):
            refuse("a patch that makes the position embeddings anything but rotations, as some RoPE nodes do")
        return rope

    def after_input(self, x: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        self._shape, self._pe = x.shape, as_matrices(rope)
        for patch in self._patches.get("post_input", []):
            returned = patch({"img": x, "pe": self._pe, "transformer_options": self._options})
            x, pe = self._sequence_of(returned, "post_input"), returned.get("pe", self._pe)
            rope, self._pe = self._rope_of(pe), pe
        return x, rope

    def before_attention(self, projected: Iterator[Projections]) -> Iterator[Projections]:
        """An attn1_patch sees the whole batch as [B, H, N, D], after the norms and before RoPE."""
        options, denoiser = self._in_force[-1], self._denoiser
        if not (patches := options.get("patches", {}).get("attn1_patch")):
            return projected

        def normed(name: str, x: Tensor) -> Tensor:
            call = denoiser.layers.calls.get(layer := f"transformer_blocks.{self._index}.attn.{name}")
            return call(x) if call else denoiser.layers.own_result(denoiser.ops, layer, x)

        *heads, ropes = zip(*((*row[:3], row.q_rope and row.q_rope.table) for row in projected), strict=True)
        (q, k, v), pe = map(torch.stack, heads), as_matrices(torch.stack(ropes))
        q, k, shape = normed("norm_q", q), normed("norm_k", k), v.shape
        pe = pe[:1] if len(self._pe) == 1 and all(map(partial(torch.equal, pe[0]), pe[1:])) else pe
        given = {name: x.transpose(1, 2) for name, x in {"q": q, "k": k, "v": v, "pe": pe}.items()}
        extra = options | {"img_slice": [self.prefix_length, shape[1]]}
        for patch in patches:
            try:
                inspect.signature(patch).bind(q, k, v, pe=pe, attn_mask=None, extra_options=extra)
            except TypeError:
                refuse("an attn1_patch for Stable Diffusion's UNet, as token merging, HyperTile and hypernetworks set")
            given |= patch(given["q"], given["k"], given["v"], pe=given["pe"], attn_mask=None, extra_options=extra)
        q, k, v, pe = (given[name].transpose(1, 2).contiguous() for name in ("q", "k", "v", "pe"))
        if not q.shape == k.shape == v.shape == shape:
            refuse("an attn1_patch that changes the number or size of the tokens, as token merging or a KV cache does")
        return map(Projections, *(x.to(denoiser.dtype) for x in (apply_rope1(q, pe), apply_rope1(k, pe), v)))

    def around_block(self, index: int, block: Block, x: Tensor, rope: Tensor) -> Tensor:
        def attn_fn(q: Tensor, k: Tensor, v: Tensor, heads: int, preferred_attention: object = None) -> Tensor:
            """[B, N, H, D] -> [B, N, H * D]."""
            rows = zip(*(y.to(self._denoiser.dtype).contiguous() for y in (q, k, v)), strict=True)
            attended = [self.attend(row, index, Projections(*qkv)) for row, qkv in enumerate(rows)]
            return torch.stack(attended).flatten(2).to(q.dtype)

        def original_block(args: dict[str, Any]) -> dict[str, Tensor]:
            has_hooks(given := args["transformer_options"], self._denoiser.config.blocks)
            self._in_force.append(given)
            try:
                return {"img": block(self._sequence_of(args, "block"), self._rope_of(args["pe"]))}
            finally:
                self._in_force.pop()

        self._options["block_index"] = self._index = index
        shared = {"transformer_options": self._options}
        if replacement := self._options.get("patches_replace", {}).get("dit", {}).get(("single_block", index)):
            args = {"img": x, "pe": self._pe, "attn_fn": attn_fn} | self._for_replacements | shared
            x = self._sequence_of(replacement(args, {"original_block": original_block}), "block")
        else:
            x = block(x, rope)
        for patch in self._patches.get("single_block", []):
            x = self._sequence_of(patch({"img": x, "x": self._latents, "block_index": index} | shared), "single_block")
        return x
