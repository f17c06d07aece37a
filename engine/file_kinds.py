"""Says what a safetensors file is when it is not the model that was asked for."""

import re

from .files.checkpoint import Checkpoint

# The first pattern that some key matches decides.
_KINDS = {
    r"\.qweight$": "a 4-bit model for QuantFunc or Nunchaku, in a format of their own. Use the bf16 or INT8 file",
    r"lora[._]|\.lo[kh][ar]_|\.hada_|\.oft_blocks|\.diff$": "a LoRA. Put it in models/loras, and use Load LoRA",
    r"^txt_norm\.weight": "the older Qwen-Image. Use Load Diffusion Model for it",
    r"^patchify_proj\.": "an LTX video model, which only the loader nodes run, and only whole",
    r"embed_tokens\.|^text_model\.|^shared\.weight": "a text encoder. Use Load CLIP for it",
    r"^(vae\.)?(decoder|encoder)\.": "a VAE. Use Load VAE for it",
}


def kind_of(checkpoint: Checkpoint) -> str | None:
    if any("quantfunc" in (key + value).lower() for key, value in checkpoint.metadata.items()):
        return "a QuantFunc model, whose format is not published. Use the bf16 or INT8 file"
    matches = (kind for pattern, kind in _KINDS.items() if any(re.search(pattern, key) for key in checkpoint.entries))
    return next(matches, None)
