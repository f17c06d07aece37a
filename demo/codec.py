"""The demo's stand-in for a VAE: a latent's 64 channels are a 4 x 4 patch of RGBA pixels."""

import torch
import torch.nn.functional as F
from torch import Tensor

PATCH = 4
CHANNELS = 4 * PATCH * PATCH


def encode(pixels: Tensor) -> Tensor:
    """[B, H, W, 3 or 4] from 0 to 1 -> [B, 64, H / 4, W / 4]. Pixels beyond the last whole patch are cropped."""
    height, width = (side // PATCH * PATCH for side in pixels.shape[1:3])
    pixels = pixels[:, :height, :width]
    alpha = pixels[..., 3:] if pixels.shape[3] == 4 else torch.ones_like(pixels[..., :1])
    # Over white, so that whatever hides under transparent pixels does not count.
    rgba = torch.cat([pixels[..., :3] * alpha + 1 - alpha, alpha], dim=3)
    return F.pixel_unshuffle(rgba.permute(0, 3, 1, 2) - 0.5, PATCH)


def decode(latent: Tensor) -> Tensor:
    """[B, 64, h, w] -> RGBA [B, 4 h, 4 w, 4] from 0 to 1."""
    return (F.pixel_shuffle(latent.float(), PATCH) + 0.5).clamp(0, 1).permute(0, 2, 3, 1)
