"""Stock's layer names on our module, which has no such layers."""

from typing import Any

import torch
from torch import nn

from ...engine.qwen_image21.config import Config


class _Placeholder(nn.Module):
    """A layer's stock name and shape without its data, so that LoRA nodes find it and their patches reach us."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.empty(shape, dtype=dtype, device="meta")  # not a Parameter, which ComfyUI would move

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.weight


class _Group(nn.Module):
    """Indexable, because ComfyUI follows a name such as `modulation.1` by index."""

    def __getitem__(self, index: int) -> nn.Module:
        return self.get_submodule(str(index))


def add_placeholders(module: nn.Module, config: Config, dtype: torch.dtype) -> None:
    module.transformer_blocks = nn.ModuleList()
    # The MLP under both of its spellings. ComfyUI makes its map of LoRA keys from these names, and offers a model no
    # other way to extend it.
    for layer, shape in (config.fused().layer_shapes() | config.fused(False).layer_shapes()).items():
        *path, name = layer.split(".")
        parent = module
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, _Group())
            parent = parent.get_submodule(part)
        parent.add_module(name, _Placeholder(shape, dtype))
