"""The models that QuickDiT knows, one row each, and the files that people mistake for them."""

import re
from collections.abc import Container
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from .files.checkpoint import COMFYUI_PREFIXES, Checkpoint, open_checkpoint
from .files.model_files import ModelFiles
from .geometry import Frames, Geometry, Variant


class Family(NamedTuple):
    name: str
    keys: tuple[str, ...]  # its file has them all, and the first only once
    linears: str  # a pattern of the layers that run on our kernels
    chunked_mlps: str = ""  # a pattern of the modules that ComfyUI should run on some rows at a time
    modulation: str = ""  # a pattern of the blocks' layers that see only the noise level
    dtype: torch.dtype = torch.bfloat16  # in which ComfyUI runs it on a GPU
    geometry: Geometry = Geometry()
    variant: Variant | None = None

    def is_ours(self, layer: str) -> bool:
        return bool(re.fullmatch(self.linears, layer))

    def is_modulation(self, layer: str) -> bool:
        return bool(re.fullmatch(self.modulation, layer))


QWEN_IMAGE_21 = Family(
    "Qwen-Image-2.1",
    ("txt_in.text_norm.weight",),
    r"transformer_blocks\.\d+\.(attn\.to_|img_mlp\.).*",
    geometry=Geometry(16, 1),
)
LTX = Family(
    "LTX",
    ("patchify_proj.weight", "transformer_blocks.0.attn2.to_k.weight"),
    r"transformer_blocks\.\d+\.\w+\.(to_[qkv]|to_out\.0|net\.0\.proj|net\.2)",  # not the gates, which are narrow
    r"transformer_blocks\.\d+\.(audio_)?ff",
    geometry=Geometry(32, 1, Frames(8)),
)
MINIMAX_H3 = Family(
    "MiniMax H3",
    ("video_patch_proj.weight", "audio_patch_proj.weight", "blocks.0.attn.qkv_proj.weight"),
    r"blocks\.\d+\.(attn\.(qkv|out)_proj|mlp\.fc[12])",
    r"blocks\.\d+\.mlp",
    r"blocks\.\d+\.adaln_proj\.linear",
    geometry=Geometry(16, 2, Frames(17, first=5, group_latents=5, first_latents=2, rounds_up=True)),
)
Z_IMAGE = Family(
    "Z-Image",
    ("cap_embedder.1.weight", "cap_pad_token", "layers.0.attention.qkv.weight"),
    r"layers\.\d+\.(attention\.(qkv|out)|feed_forward\.w[123])",
    r"layers\.\d+\.feed_forward",
    r"layers\.\d+\.adaLN_modulation\.0",
    variant=Variant("dec_net.final_layer.linear.weight", 3072, Geometry(1, 32)),  # works on pixels
)
WAN = Family(
    "Wan",
    ("head.modulation", "blocks.0.self_attn.q.weight"),
    r"(vace_)?blocks\.\d+\.((self|cross)_attn\.([qkvo]|[kv]_img)|ffn\.[02])",
    r"(vace_)?blocks\.\d+\.ffn",
    dtype=torch.float16,
    geometry=Geometry(8, 2, Frames(4)),
    variant=Variant("head.head.weight", 192, Geometry(16, 2, Frames(4))),  # Wan 2.2 5B
)
KREA_2 = Family(
    "Krea 2",
    ("txtfusion.projector.weight", "blocks.0.attn.wq.weight"),
    r"blocks\.\d+\.(attn\.(w[qkvo]|gate)|mlp\.(gate|up|down))",
    r"blocks\.\d+\.mlp",
)
FLUX = Family(
    "Flux",
    ("double_blocks.0.img_attn.qkv.weight", "img_in.weight", "time_in.in_layer.weight", "final_layer.linear.weight"),
    r"double_blocks\.\d+\.(img|txt)_(attn\.(qkv|proj)|mlp\.[02])|single_blocks\.\d+\.linear[12]",
    r"double_blocks\.\d+\.img_mlp",
    r"(double|single)_blocks\.\d+\.(img_mod|txt_mod|modulation)\.lin",
    variant=Variant("final_layer.linear.weight", 128, Geometry(16, 1)),  # Flux 2
)
QWEN_IMAGE = Family(
    "Qwen-Image",
    ("transformer_blocks.0.txt_mod.1.weight", "transformer_blocks.0.attn.add_q_proj.weight", "proj_out.weight"),
    r"transformer_blocks\.\d+\.(attn\.(to_([qkv]|out\.0|add_out)|add_[qkv]_proj)|(img|txt)_mlp\.net\.(0\.proj|2))",
    r"transformer_blocks\.\d+\.img_mlp",
    r"transformer_blocks\.\d+\.(img|txt)_mod\.1",
)
FAMILIES = [QWEN_IMAGE_21, LTX, MINIMAX_H3, Z_IMAGE, WAN, KREA_2, FLUX, QWEN_IMAGE]
# The first pattern that some key matches decides.
_KINDS = {
    r"lora[._]|\.lo[kh][ar]_|\.hada_|\.oft_blocks|\.diff$": "a LoRA. Put it in models/loras, and use Load LoRA",
    r"embed_tokens\.|^text_model\.|^shared\.weight": "a text encoder. Use Load CLIP for it",
    r"^(vae\.)?(decoder|encoder)\.": "a VAE. Use Load VAE for it",
    r"^(single_transformer_blocks|all_x_embedder|condition_embedder|audio_proj_in)\.": (
        "a model with diffusers' names for its layers. Use the single file that is published for ComfyUI"
    ),
}


def open_model_file(files: ModelFiles) -> AbstractContextManager[Checkpoint]:
    return open_checkpoint(files, [family.keys[0] for family in FAMILIES])


def family_with(keys: Container[str]) -> Family | None:
    return next((family for family in FAMILIES if all(key in keys for key in family.keys)), None)


def family_of(checkpoint: Checkpoint) -> Family | None:
    return family_with(checkpoint.entries)


def sealed_kind_of(checkpoint: Checkpoint) -> str | None:
    """ComfyUI would take such a file for its model, and run that without the blocks' weights."""
    if any("quantfunc" in (key + value).lower() for key, value in checkpoint.metadata.items()):
        return "a QuantFunc model, whose format is not published. Use the bf16 or INT8 file"
    if any(key.endswith(".qweight") for key in checkpoint.entries):
        return "a 4-bit model for QuantFunc or Nunchaku, in a format of their own. Use the bf16 or INT8 file"
    return None


def kind_of(checkpoint: Checkpoint) -> str | None:
    """What a file is that could not be opened as Qwen-Image-2.1. Some diffusion models have these keys too."""
    if (family := family_of(checkpoint)) and family is not QWEN_IMAGE_21:
        return sealed_kind_of(checkpoint) or f"a model of the family {family.name}. Open it with a QuickDiT loader node"
    # An all-in-one file is what its diffusion model is, whatever lies beside that.
    keys = [key for key in checkpoint.entries if key.startswith(COMFYUI_PREFIXES[0])] or list(checkpoint.entries)
    matches = (kind for pattern, kind in _KINDS.items() if any(re.search(pattern, key) for key in keys))
    return sealed_kind_of(checkpoint) or next(matches, None)
