"""The model's sizes, read from a checkpoint's shapes."""

from dataclasses import dataclass, replace

from ...kernels.common.hadamard import GROUP
from ...kernels.gemm import Epilogue
from ...kernels.selfcheck import Use
from ..blocks import count_blocks, require_all_blocks
from ..families import QWEN_IMAGE_21, family_of, kind_of
from ..files.checkpoint import HINT, HINT_FOR_8BIT, Checkpoint
from ..files.layer_reader import Sources
from ..files.model_files import read_json
from ..formats.precision import Precision
from ..gguf_models import foreign_gguf
from .layout import AXES

EPS = 1e-6
HEAD_DIM = 128
TIME_FEATURES = 256
SHIFT = 0.69  # of the noise schedule; ComfyUI uses this one at every size
LIMITS = {"blocks": 128, "width": 8192, "hidden": 32768, "context_dim": 16384, "channels": 1024}
# What diffusers' config may state, and no shape shows.
_ASSUMED = {"axes_dims_rope": list(AXES), "eps": EPS, "patch_size": 1, "causal_condition": True}


@dataclass(frozen=True)
class Config:
    blocks: int = 32
    width: int = 4096
    hidden: int = 12288
    context_dim: int = 4096
    channels: int = 64
    fused_mlp: bool = True  # the file has `gate_up` for `gate_layer` and `proj`
    exact_blocks: frozenset[int] = frozenset()  # the file has a hint for 8-bit attention in other blocks, but not these

    @property
    def heads(self) -> int:
        return self.width // HEAD_DIM

    @property
    def uses(self) -> list[Use]:
        """Of a block's four products."""
        modulated = [Use(epilogue, self.width, modulated=True) for epilogue in (Epilogue.STORE, Epilogue.SWIGLU)]
        return [*modulated, Use(Epilogue.ADD_GATED, self.width), Use(Epilogue.ADD_GATED, self.hidden)]

    def fused(self, fused_mlp: bool = True) -> "Config":
        return replace(self, fused_mlp=fused_mlp)

    def sources(self) -> dict[str, dict[str, tuple[int, ...]]]:
        """The engine's layers, whose MLP is always fused, each with the file's layers that hold its rows."""
        stored = self.layer_shapes()
        return {
            layer: {name: stored[name] for name in ([layer] if layer in stored else halves_of(layer))}
            for layer in self.fused().layer_shapes()
        }

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """Each layer's name in a file, and the shape of its `.weight`."""
        width, square = self.width, (self.width, self.width)
        gate_up = ["img_mlp.gate_up"] if self.fused_mlp else halves_of("img_mlp.gate_up")
        block: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(["attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0"], square),
            **dict.fromkeys(["attn.norm_q", "attn.norm_k"], (HEAD_DIM,)),
            **dict.fromkeys(gate_up, (2 * self.hidden // len(gate_up), width)),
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


def halves_of(gate_up: str) -> list[str]:
    return [gate_up.removesuffix("gate_up") + half for half in ("gate_layer", "proj")]


def read_config(checkpoint: Checkpoint) -> Config:
    """Checks every layer against it too, so a wrong file is refused before any weight is read."""
    if checkpoint.is_gguf and not family_of(checkpoint):
        raise foreign_gguf(checkpoint)
    try:
        config = _sizes_of(checkpoint)
        for layer, shape in config.layer_shapes().items():
            checkpoint.checked_parts(layer, shape)
    except ValueError:
        if kind := kind_of(checkpoint):
            raise ValueError(f"{checkpoint.name} is not a Qwen-Image-2.1 diffusion model, but {kind}") from None
        raise
    require_all_blocks(checkpoint)
    stated = read_json(checkpoint.files.config) if checkpoint.files.config else {}
    for name, ours in _ASSUMED.items():
        if stated.get(name, ours) != ours:
            raise checkpoint.error(f"its config.json has {name} {stated[name]!r}, and QuickDiT runs only {ours!r}")
    return replace(config, exact_blocks=_exact_blocks(checkpoint, config.blocks))


def _exact_blocks(checkpoint: Checkpoint, blocks: int) -> frozenset[int]:
    hints, every = checkpoint.attention_hints, frozenset(range(blocks))
    hinted = {i for i in every if HINT_FOR_8BIT in hints.get(f"transformer_blocks.{i}.attn{HINT}", [])}
    return every - hinted if hinted else frozenset()


def _sizes_of(checkpoint: Checkpoint) -> Config:
    def rows(layer: str) -> int:
        # Rows, because packed formats shorten the columns.
        entry = checkpoint.entries.get(f"{layer}.weight")
        if not entry or not entry.shape or not entry.shape[0]:
            raise checkpoint.error(f"not a Qwen-Image-2.1 diffusion model: it has no {layer}.weight")
        return entry.shape[0]

    mlp = "transformer_blocks.0.img_mlp"
    fused_mlp = f"{mlp}.gate_up.weight" in checkpoint.entries
    config = Config(
        context_dim=rows("txt_in.text_norm"),
        width=rows("img_in"),
        hidden=rows(f"{mlp}.gate_up") // 2 if fused_mlp else rows(f"{mlp}.proj"),
        channels=rows("proj_out"),
        blocks=count_blocks(checkpoint),
        fused_mlp=fused_mlp,
    )
    for name, limit in LIMITS.items():
        if not 0 < (size := getattr(config, name)) <= limit:
            raise checkpoint.error(f"its {name} is {size:,}, and must be from 1 to {limit:,}")
    if config.width % HEAD_DIM:
        raise checkpoint.error(f"its width, {config.width}, is not a whole number of {HEAD_DIM}-wide heads")
    return config


def check_quantizable(checkpoint: Checkpoint, config: Config) -> None:
    if config.width % GROUP or config.hidden % GROUP:
        widths = f"{config.width} and {config.hidden}"
        raise checkpoint.error(f"quantizing needs widths in multiples of {GROUP}, not {widths}. Use precision exact.")


def files_precision(checkpoint: Checkpoint, config: Config) -> Precision | None:
    """That of all block linears. A file that mixes them has none, and takes the default, which harms no layer much."""
    found = {checkpoint.own_precision(layer) for layer in config.layer_shapes() if QWEN_IMAGE_21.is_ours(layer)}
    return found.pop() if len(found) == 1 else None


def quantizable_sources(checkpoint: Checkpoint) -> Sources:
    check_quantizable(checkpoint, config := read_config(checkpoint))
    return config.sources()
