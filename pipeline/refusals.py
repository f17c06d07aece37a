"""What diffusers' own transformer does and ours cannot. Each raises by name."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

OWN = "Use diffusers' own transformer for that."
ATTENTION = "It has its own attention: choose it with load_transformer(attention=...)."
FUSED = "Its kernels are already fused and compiled."
PRECISION = "Choose a format with load_transformer(precision=...)."


@torch.compiler.disable  # or a caller's torch.compile would swallow the error
def refuse(what: str, advice: str = OWN) -> NoReturn:
    raise RuntimeError(f"QuickDiT's transformer does not support {what}. {advice}")


def _refused(what: str, advice: str = OWN) -> Callable[..., NoReturn]:
    return lambda *args, **kwargs: refuse(what, advice)


class FusedBlocks:
    """The pipeline only counts the blocks. They are no modules, so a hook on one would never run."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    __getitem__ = _refused("reaching into transformer_blocks")


class Refusals:
    from_pretrained = from_config = from_single_file = _refused("diffusers' loaders", "Use load_transformer.")
    save_pretrained = _refused("save_pretrained", "To write a quantized file, run quickdit convert.")
    push_to_hub = _refused("push_to_hub")
    load_state_dict = _refused("load_state_dict", "Use load_transformer.")
    save_lora_adapter = _refused("save_lora_adapter")
    add_adapter = _refused("add_adapter, or any training")
    set_adapter = enable_adapters = disable_adapters = active_adapters = _refused(
        "PEFT's own calls", "Use the pipeline's set_adapters, enable_lora, disable_lora or get_active_adapters."
    )
    enable_gradient_checkpointing = _refused("enable_gradient_checkpointing, or any training")
    enable_cache = _refused("enable_cache, or any step cache")
    enable_parallelism = _refused("enable_parallelism", "Give each GPU its own pictures.")
    enable_layerwise_casting = _refused("enable_layerwise_casting", PRECISION)
    dequantize = _refused("dequantize", PRECISION)
    set_attn_processor = _refused("set_attn_processor, or any attention processor", ATTENTION)
    set_attention_backend = _refused("set_attention_backend", ATTENTION)
    set_use_memory_efficient_attention_xformers = _refused("xformers", ATTENTION)
    set_use_npu_flash_attention = set_use_xla_flash_attention = _refused("NPU or XLA flash attention", ATTENTION)
    fuse_qkv_projections = _refused("fuse_qkv_projections", FUSED)
    compile = _refused("torch.compile", FUSED)
    compile_repeated_blocks = _refused("compile_repeated_blocks", FUSED)

    def train(self, mode: bool = True) -> Any:
        if mode:
            refuse("training")
        self.training = False
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        return self.train(requires_grad)
