"""The models that QuickDiT knows, one row each, and the files that people mistake for them."""

import re
from contextlib import AbstractContextManager
from typing import NamedTuple

from .files.checkpoint import Checkpoint, open_checkpoint
from .files.model_files import ModelFiles


class Family(NamedTuple):
    name: str
    keys: tuple[str, ...]  # its file has them all, and the first only once
    linears: str  # a pattern of the layers that run on our kernels
    chunked_mlps: str = ""  # a pattern of the modules that ComfyUI should run on some rows at a time

    def is_ours(self, layer: str) -> bool:
        return bool(re.fullmatch(self.linears, layer))


QWEN_IMAGE_21 = Family(
    "Qwen-Image-2.1", ("txt_in.text_norm.weight",), r"transformer_blocks\.\d+\.(attn\.to_|img_mlp\.).*"
)
LTX = Family(
    "LTX",
    ("patchify_proj.weight", "transformer_blocks.0.attn2.to_k.weight"),
    r"transformer_blocks\.\d+\.\w+\.(to_[qkv]|to_out\.0|net\.0\.proj|net\.2)",  # not the gates, which are narrow
    r"transformer_blocks\.\d+\.(audio_)?ff",
)
FAMILIES = [QWEN_IMAGE_21, LTX]
# The first pattern that some key matches decides.
_KINDS = {
    r"\.qweight$": "a 4-bit model for QuantFunc or Nunchaku, in a format of their own. Use the bf16 or INT8 file",
    r"lora[._]|\.lo[kh][ar]_|\.hada_|\.oft_blocks|\.diff$": "a LoRA. Put it in models/loras, and use Load LoRA",
    r"(^|\.)txt_norm\.weight": "the older Qwen-Image. Use Load Diffusion Model for it",
    r"^patchify_proj\.": "an LTX video model. Open it with a QuickDiT loader node, as one complete safetensors file",
    r"embed_tokens\.|^text_model\.|^shared\.weight": "a text encoder. Use Load CLIP for it",
    r"^(vae\.)?(decoder|encoder)\.": "a VAE. Use Load VAE for it",
}


def open_model_file(files: ModelFiles) -> AbstractContextManager[Checkpoint]:
    return open_checkpoint(files, [family.keys[0] for family in FAMILIES])


def family_of(checkpoint: Checkpoint) -> Family | None:
    return next((family for family in FAMILIES if checkpoint.entries.keys() >= set(family.keys)), None)


def kind_of(checkpoint: Checkpoint) -> str | None:
    if any("quantfunc" in (key + value).lower() for key, value in checkpoint.metadata.items()):
        return "a QuantFunc model, whose format is not published. Use the bf16 or INT8 file"
    matches = (kind for pattern, kind in _KINDS.items() if any(re.search(pattern, key) for key in checkpoint.entries))
    return next(matches, None)
