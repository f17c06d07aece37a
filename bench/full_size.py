"""Each family at its published widths, and at the size of ComfyUI's template for it."""

import math
import pkgutil
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..engine import families
from ..engine.qwen_image21.benchmark.random_model import QK_NORM


class FullSize(NamedTuple):
    family: families.Family
    module: str  # under comfy.ldm
    config: dict[str, Any]  # with one block of each kind
    latent: list[tuple[int, ...]]  # the shape of each part
    text: tuple[int, int]  # tokens and width
    blocks: tuple[str, ...]

    def build(self, operations: Any, device: torch.device, **changes: Any) -> nn.Module:
        model = pkgutil.resolve_name(f"comfy.ldm.{self.module}")
        return model(**self.config | changes, operations=operations, dtype=self.family.dtype, device=device)


LTX = FullSize(
    families.LTX,
    "lightricks.av_model:LTXAVModel",
    {"num_layers": 1, "apply_gated_attention": True, "cross_attention_adaln": True, "rope_type": "split"}
    | {"use_middle_indices_grid": True, "caption_proj_before_connector": True, "caption_projection_first_linear": False}
    | {"connector_num_attention_heads": 32, "audio_connector_attention_head_dim": 64, "connector_num_layers": 8},
    [(1, 128, 16, 22, 40), (1, 8, 126, 16)],  # 1280 x 704, 121 frames
    (1024, 4096 + 2048),
    ("transformer_blocks.0",),
)
_WAN = FullSize(
    families.WAN,
    "wan.model:WanModel",
    {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 1},
    [(1, 16, 21, 80, 80)],  # 640 x 640, 81 frames
    (512, 4096),
    ("blocks.0",),
)
_FLUX_1 = FullSize(
    families.FLUX,
    "flux.model:Flux",
    {"in_channels": 16, "out_channels": 16, "vec_in_dim": None, "context_in_dim": 4096, "hidden_size": 3072}
    | {"mlp_ratio": 4.0, "num_heads": 24, "depth": 1, "depth_single_blocks": 1, "axes_dim": [16, 56, 56]}
    | {"theta": 10000, "patch_size": 2, "qkv_bias": True, "guidance_embed": False, "txt_ids_dims": []},
    [(1, 16, 128, 128)],  # 1024 x 1024, as for the other pictures
    (256, 4096),
    ("double_blocks.0", "single_blocks.0"),
)
_FLUX_2 = _FLUX_1._replace(
    config=_FLUX_1.config
    | {"in_channels": 128, "out_channels": 128, "mlp_ratio": 3.0, "axes_dim": [32] * 4, "patch_size": 1}
    | {"qkv_bias": False, "ops_bias": False, "global_modulation": True, "mlp_silu_act": True},
    latent=[(1, 128, 64, 64)],
    text=(512, 4096),
)
MODELS = {
    "LTX-2.3 and 2.5": LTX,
    "MiniMax H3": FullSize(
        families.MINIMAX_H3,
        "minimax.model:MiniMaxH3Model",
        {"num_layers": 1, "token_refiner_num_layers": 1},
        [(1, 24, 37, 30, 54), (1, 32, 2, 207)],  # 864 x 480, 124 frames
        (256, 5376),
        ("blocks.0",),
    ),
    "Z-Image": FullSize(
        families.Z_IMAGE,
        "lumina.model:NextDiT",
        {"in_channels": 16, "dim": 3840, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 30, "qk_norm": True}
        | {"ffn_dim_multiplier": 8 / 3, "cap_feat_dim": 2560, "axes_dims": [32, 48, 48], "z_image_modulation": True},
        [(1, 16, 128, 128)],
        (128, 2560),
        ("layers.0",),
    ),
    "Wan 2.1 1.3B": _WAN._replace(
        config=_WAN.config | {"dim": 1536, "ffn_dim": 8960, "num_heads": 12},
        latent=[(1, 16, 9, 60, 104)],  # 832 x 480, 33 frames
    ),
    "Wan 2.2 14B": _WAN,
    "Krea 2": FullSize(
        families.KREA_2, "krea2.model:SingleStreamDiT", {"layers": 1}, [(1, 16, 128, 128)], (128, 30720), ("blocks.0",)
    ),
    "Flux 1": _FLUX_1,
    "Flux 2 klein 4B": _FLUX_2,
    "Flux 2 dev": _FLUX_2._replace(config=_FLUX_2.config | {"hidden_size": 6144, "num_heads": 48}),
    "Qwen-Image": FullSize(
        families.QWEN_IMAGE,
        "qwen_image.model:QwenImageTransformer2DModel",
        {"num_layers": 1},
        [(1, 16, 1, 166, 166)],  # 1328 x 1328
        (128, 3584),
        ("transformer_blocks.0",),
    ),
}


def random_tensor(key: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """For a model's tensor of that name. Norms of q and k make attention about as sharp as a trained model's."""
    values = torch.randn(shape, generator=generator, device=generator.device)
    if not key.endswith(".weight"):
        return values * 0.2  # biases and modulation
    if len(shape) > 1:
        return values * math.prod(shape[1:]) ** -0.5
    is_qk = any(name in key for name in ("q_norm", "k_norm", "norm_q", "norm_k", "query_norm", "key_norm"))
    return values.fill_(QK_NORM if is_qk else 1)
