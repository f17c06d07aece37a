"""A whole QwenImage21Pipeline with tiny random models, made without a download."""

from pathlib import Path

import torch
from diffusers import AutoencoderKLQwenImage21, FlowMatchEulerDiscreteScheduler, QwenImage21Pipeline
from tokenizers import pre_tokenizers
from transformers import (
    Qwen2Tokenizer,
    Qwen2VLImageProcessor,
    Qwen3VLConfig,
    Qwen3VLForConditionalGeneration,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

from .oracle import CONTEXT_DIM, diffusers_model

MARKERS = ["im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
CHAT_TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content[0].text }}<|im_end|>\n{% endfor %}"
TEXT = {
    "hidden_size": CONTEXT_DIM,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_heads": 1,
    "out_hidden_size": CONTEXT_DIM,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0],
}
VAE = {"base_dim": 4, "decoder_base_dim": 4, "num_res_blocks": 1}


def tiny_processor() -> Qwen3VLProcessor:
    """A token is a byte, and a picture keeps its size, down to 32 x 32."""
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=[], extra_special_tokens=[f"<|{name}|>" for name in MARKERS])
    pictures = Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 32**2, "longest_edge": 4096**2})
    return Qwen3VLProcessor(pictures, tokenizer, Qwen3VLVideoProcessor(), chat_template=CHAT_TEMPLATE)


def text_encoder_config(processor: Qwen3VLProcessor, text: dict, vision: dict) -> Qwen3VLConfig:
    return Qwen3VLConfig(
        text_config={"vocab_size": len(processor.tokenizer)} | text,
        vision_config=vision,
        image_token_id=processor.image_token_id,
        video_token_id=processor.video_token_id,
        vision_start_token_id=processor.vision_start_token_id,
        vision_end_token_id=processor.vision_end_token_id,
    )


def save_pipeline(folder: Path, text_encoder, vae, transformer) -> Path:
    scheduler = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    QwenImage21Pipeline(scheduler, vae, text_encoder, tiny_processor(), transformer).save_pretrained(folder)
    return folder


def save_tiny_pipeline(folder: Path) -> Path:
    """Always the same files. Its transformer is `oracle.diffusers_model()`, which every precision accepts."""
    with torch.random.fork_rng(devices=[]):
        transformer = diffusers_model()
        torch.manual_seed(11)
        vae = AutoencoderKLQwenImage21(**VAE)
        text_encoder = Qwen3VLForConditionalGeneration(text_encoder_config(tiny_processor(), TEXT, VISION))
        return save_pipeline(folder, text_encoder, vae, transformer)


def open_pipeline(folder: Path, **options) -> QwenImage21Pipeline:
    pipe = QwenImage21Pipeline.from_pretrained(folder, **options)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(pipe: QwenImage21Pipeline, prompt="a red fox", **options) -> torch.Tensor:
    """[B, 4, 64, 96], from 0 to 1, always from the same noise."""
    defaults = {"height": 64, "width": 96, "num_inference_steps": 3, "output_resolution": 64, "output_type": "pt"}
    return pipe(prompt, generator=torch.Generator().manual_seed(0), **defaults | options).images


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    assert a.shape == b.shape
    return (a.float().cpu() - b.float().cpu()).abs().max().item()
