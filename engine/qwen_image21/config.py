"""The model's sizes, read from a checkpoint's shapes."""

from dataclasses import dataclass

from ..files.checkpoint import Checkpoint

EPS = 1e-6
HEAD_DIM = 128
TIME_FEATURES = 256
SHIFT = 0.69  # of the noise schedule; ComfyUI uses this one at every size


@dataclass(frozen=True)
class Config:
    blocks: int = 32
    width: int = 4096
    hidden: int = 12288
    context_dim: int = 4096
    channels: int = 64
    fused_mlp: bool = True  # the file has `gate_up` for `gate_layer` and `proj`

    @property
    def heads(self) -> int:
        return self.width // HEAD_DIM

    @property
    def gate_up_layers(self) -> list[str]:
        return ["img_mlp.gate_up"] if self.fused_mlp else ["img_mlp.gate_layer", "img_mlp.proj"]

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """Each layer's name in a file, and the shape of its `.weight`."""
        width, square = self.width, (self.width, self.width)
        block: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(["attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0"], square),
            **dict.fromkeys(["attn.norm_q", "attn.norm_k"], (HEAD_DIM,)),
            **dict.fromkeys(self.gate_up_layers, (2 * self.hidden // len(self.gate_up_layers), width)),
            "img_mlp.out": (width, self.hidden),
        }
        return {
            "txt_in.text_norm": (self.context_dim,),
            "txt_in.in_layer": (width, self.context_dim),
            "txt_in.out_layer": square,
            "img_in": (width, self.channels),
            "time_text_embed.timestep_embedder.linear_1": (width, TIME_FEATURES),
            "time_text_embed.timestep_embedder.linear_2": square,
            "modulation.1": (4 * width, width),
            **{f"transformer_blocks.{i}.{name}": shape for i in range(self.blocks) for name, shape in block.items()},
            "norm_out.linear": square,
            "proj_out": (self.channels, width),
        }


def read_config(checkpoint: Checkpoint) -> Config:
    """Checks every layer against it too, so a wrong file is refused before any weight is read."""

    def rows(layer: str) -> int:
        # Rows, because packed formats shorten the columns.
        shape = checkpoint.shapes.get(f"{layer}.weight")
        if not shape or not shape[0]:
            raise checkpoint.error(f"not a Qwen-Image-2.1 diffusion model: it has no {layer}.weight")
        return shape[0]

    fused_mlp = "transformer_blocks.0.img_mlp.gate_up.weight" in checkpoint.shapes
    mlp = "transformer_blocks.0.img_mlp"
    config = Config(
        context_dim=rows("txt_in.text_norm"),
        width=rows("img_in"),
        hidden=rows(f"{mlp}.gate_up") // 2 if fused_mlp else rows(f"{mlp}.proj"),
        channels=rows("proj_out"),
        blocks=len({key.split(".")[1] for key in checkpoint.shapes if key.startswith("transformer_blocks.")}),
        fused_mlp=fused_mlp,
    )
    if config.width % HEAD_DIM:
        raise checkpoint.error(f"its width, {config.width}, is not a whole number of {HEAD_DIM}-wide heads")
    for layer, shape in config.layer_shapes().items():
        checkpoint.check_layer(layer, shape)
    return config
