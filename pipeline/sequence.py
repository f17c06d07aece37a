"""From diffusers' one sequence of text and pictures to the engine's text, references and target."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..engine.qwen_image21.config import Config
from ..engine.qwen_image21.inputs import Prompt, check_batch, check_shape, split_prompts
from .refusals import refuse

TOKENS_PER_SLOT = 4  # the text encoder has one place for each 2 x 2 tokens of a picture

Shapes = Sequence[Sequence[tuple[int, int, int]]]  # for each prompt: the (1, h, w) of each reference, then the target


def split_pictures(config: Config, hidden_states: Tensor, img_shapes: Shapes) -> list[Tensor]:
    """[B, S, channels] -> views [B, channels, h, w] of each reference, then of the target."""
    shapes = img_shapes[0]
    if any(other != shapes for other in img_shapes) or any(frames != 1 for frames, _, _ in shapes):
        refuse(f"the img_shapes {img_shapes}", "Give every prompt the same sizes, each with one frame.")
    lengths = [math.prod(shape) for shape in shapes]
    check_shape("hidden_states", hidden_states, ["B", sum(lengths), config.channels])
    pieces = hidden_states.split(lengths, dim=1)
    return [piece.mT.unflatten(2, shape[1:]) for piece, shape in zip(pieces, shapes, strict=True)]


def prompts_of(
    config: Config, pictures: Sequence[Tensor], embeddings: Tensor, img_mask: Tensor, text_mask: Tensor | None
) -> list[Prompt]:
    """img_mask [B, T + the target's places] is true at pictures. As in diffusers, its first row holds for all."""
    *references, target = pictures
    hint = ". Is it from this model's text encoder?"
    check_shape("encoder_hidden_states", embeddings, [len(target), "T", config.context_dim], hint)
    check_batch(len(target))
    length, is_picture = embeddings.shape[1], img_mask[0].bool().cpu()
    places = [picture.shape[2:].numel() // TOKENS_PER_SLOT for picture in pictures]

    # The mask must be what these pictures would make of the text, each in one piece and the target last.
    found = is_picture[:length].nonzero().flatten().tolist()
    firsts = [sum(places[:index]) for index in range(len(references))]
    spans = [found[first : first + count] for first, count in zip(firsts, places, strict=False)]
    if (
        any(picture.shape[2:].numel() % TOKENS_PER_SLOT for picture in pictures)
        or len(found) != sum(places[:-1])
        or any(span[-1] - span[0] >= len(span) for span in spans)
        or not torch.equal(is_picture[length:], is_picture.new_ones(places[-1]))
    ):
        sizes = [tuple(picture.shape[2:]) for picture in pictures]
        raise ValueError(f"img_mask does not fit {length} embeddings and latents of the sizes {sizes}")

    slots = [span[0] - first for span, first in zip(spans, firsts, strict=True)]
    text = (~is_picture[:length]).nonzero().flatten()
    if text_mask is not None:
        check_shape("encoder_hidden_states_mask", text_mask, embeddings.shape[:2])
        text_mask = text_mask.bool().cpu()[:, text]
    prompts = split_prompts(config, embeddings[:, text], target.shape[2:], references, slots, text_mask)
    return [replace(prompt, shifts=False) for prompt in prompts]
