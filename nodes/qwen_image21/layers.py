"""Stock's layers on our module: LoRA nodes find their names and shapes, and other nodes call them or hook them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from ...engine.qwen_image21.denoiser import Denoiser
from ..common.refusals import refuse

_WRITES = ("__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


class _NoValues(Tensor):
    """A weight's shape and dtype. A plain meta tensor would take any change in silence."""

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
        if writes and isinstance(args[0], cls) and args[0].is_meta:
            refuse("writing into a layer's weight, as a LoRA loader with a merge of its own may do")
        return super().__torch_function__(function, types, args, kwargs)


class _Layer(nn.Module):
    weight: Any
    bias: Any

    def __init__(self, denoiser: Denoiser, name: str, shape: tuple[int, ...]) -> None:
        nn.Module.__init__(self)  # a Linear's would allocate its weight
        self._denoiser, self._name, self.bias = denoiser, name, None
        # Not a Parameter, which ComfyUI would move.
        self.weight = self.own_weight = torch.empty(shape, dtype=denoiser.dtype, device="meta").as_subclass(_NoValues)
        self.out_features, self.in_features = shape[0], shape[-1]

    def forward(self, x: Tensor) -> Tensor:
        denoiser = self._denoiser
        if not denoiser.layers.calls:  # or the pass has done both
            if denoiser.weights.absent:
                refuse("running a layer before the sampler has loaded the model, as a node may do", [self._name])
            denoiser.require_plain_products()
        return denoiser.layers.own_result(denoiser.ops, self._name, x).to(x.dtype)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.weight


class _Linear(_Layer, nn.Linear):
    """Some nodes find their layers by this class."""


class _Group(nn.Module):
    """Indexable, because ComfyUI follows a name such as `modulation.1` by index."""

    def __getitem__(self, index: int) -> nn.Module:
        return self.get_submodule(str(index))

    def __iter__(self) -> Iterator[nn.Module]:
        return self.children()

    def forward(self, *_args: Any, **_kwargs: Any) -> None:
        refuse("calling a whole block or attention of the model, as some block caches do")


def _is_hooked(module: nn.Module) -> bool:
    forward = vars(module).get("forward")  # a node that puts the original back leaves it here
    is_replaced = forward is not None and forward != type(module).forward.__get__(module)
    return bool(module._forward_hooks or module._forward_pre_hooks or is_replaced)


class StockLayers:
    def __init__(self, root: nn.Module, denoiser: Denoiser) -> None:
        """Puts them on `root`."""
        root.transformer_blocks, config = nn.ModuleList(), denoiser.config
        # The MLP under both of its spellings. ComfyUI makes its map of LoRA keys from these names, and offers a model
        # no other way to extend it.
        # The halves come last, so that its map names them, and not rows of `gate_up`, which a bypass LoRA would drop.
        shapes = config.fused().layer_shapes() | config.fused(False).layer_shapes()
        unweighted = [f"transformer_blocks.{i}.img_norm{n}" for i in range(config.blocks) for n in (1, 2)]
        for layer in [*shapes, *unweighted, "pe_embedder", "norm_out.norm"]:
            *path, name = layer.split(".")
            parent = root
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, _Group())
                parent = parent.get_submodule(part)
            shape = shapes.get(layer)
            parent.add_module(name, (_Linear if shape[1:] else _Layer)(denoiser, layer, shape) if shape else _Group())
        self._blocks, self._block_count = root.transformer_blocks, config.blocks
        self._places = [
            (f"{path}.{name}".lstrip("."), parent._modules, name, module)
            for path, parent in root.named_modules()
            for name, module in parent.named_children()
        ]
        self.names = {path for path, *_, module in self._places if isinstance(module, _Layer)}

    def changed(self) -> dict[str, Any]:
        """What to call for each layer that another node has hooked or replaced. It refuses any other change."""
        if len(self._blocks) != self._block_count:
            refuse("adding or removing blocks, as nodes that repeat or prune layers do")
        calls, all_hooked = {}, bool(_global_forward_hooks or _global_forward_pre_hooks)
        for path, siblings, name, module in self._places:
            if siblings.get(name) is not module or _is_hooked(module) or (all_hooked and isinstance(module, _Linear)):
                if path not in self.names:
                    refuse("hooks on a whole block or on a part other than a linear, as block caches put on", [path])
                calls[path] = siblings[name]
            state = vars(module)
            if path in self.names and (
                state.get("weight") is not state["own_weight"]
                or state.get("bias", True) is not None
                or state.get("weight_function")
            ):
                refuse(
                    "giving a layer another weight or a bias, as a LoRA loader with a merge of its own may do", [path]
                )
        return calls
