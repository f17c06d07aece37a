"""What other people's nodes do to a model's named layers."""

import logging
from functools import partial
from types import SimpleNamespace

import comfy.model_management
import folder_paths
import torch
import torch.nn.functional as F
from comfy.patcher_extension import WrappersMP
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_forward_hook

from .registry import node


class Around(torch.nn.Module):
    def __init__(self, layer, branch):
        super().__init__()
        self.layer, self.branch = layer, branch

    def forward(self, x):
        return self.layer(x) + self.branch(x)


def _branches(name, strength):
    lora = load_file(folder_paths.get_full_path("loras", name))

    def branch(key):
        return lambda x: strength * F.linear(F.linear(x, lora[key].to(x)), lora[key.replace("_A", "_B")].to(x))

    layers = {key.partition(".")[2].removesuffix(".lora_A.weight"): key for key in lora if "lora_A" in key}
    return {layer: branch(key) for layer, key in layers.items()}


def _for_each_call(model, put_on):
    """`put_on` gives the handles of the hooks that it puts on the module."""

    def wrapper(forward, *args, **kwargs):
        handles = put_on(forward.class_obj, args[1][0].item())
        try:
            return forward(*args, **kwargs)
        finally:
            for handle in handles:
                handle.remove()

    model.add_wrapper(WrappersMP.DIFFUSION_MODEL, wrapper)


@node("MODEL", model="MODEL", lora_name="STRING", strength="FLOAT", way="STRING")
def StandInUnmergedLora(model, lora_name, strength, way):
    model, branches = model.clone(), _branches(lora_name, strength)

    def hooks(module, sigma):
        wanted = {} if way == "hooks for the first step" and sigma < 1 else branches
        return [
            layer.register_forward_hook(lambda _, x, y, branch=wanted[name]: y + branch(x[0]))
            for name, layer in module.named_modules()
            if isinstance(layer, torch.nn.Linear) and name in wanted
        ]

    def global_hook(module, _sigma):
        of_layer = {module.get_submodule(name): branch for name, branch in branches.items()}
        return [register_module_forward_hook(lambda m, x, y: y + of_layer[m](x[0]) if m in of_layer else None)]

    if "hook" in way:
        _for_each_call(model, global_hook if way == "a global hook" else hooks)
        return model
    for layer, branch in branches.items():
        original = model.get_model_object(path := f"diffusion_model.{layer}")
        if way == "another module":
            model.add_object_patch(path, Around(original, branch))
        else:
            model.add_object_patch(f"{path}.forward", Around(original.forward, branch).forward)
    return model


@node("MODEL", model="MODEL", layer="STRING", kind="STRING")
def StandInLayerChange(model, layer, kind):
    model = model.clone()

    def on_layer(put_on):
        _for_each_call(model, lambda module, _: [put_on(module.get_submodule(layer))])

    class Attribute:
        def __init__(self, module, name, value):
            before = getattr(module, name, None)
            setattr(module, name, value)
            self.remove = lambda: setattr(module, name, before)

    def note_rows(_, x):
        logging.info("the layer has %d rows", x[0].shape[-2])

    {
        "halve its input": lambda: on_layer(lambda m: m.register_forward_pre_hook(lambda _, x: x[0] / 2)),
        "halve its input in place": lambda: on_layer(lambda m: m.register_forward_pre_hook(lambda _, x: x[0].div_(2))),
        "note its rows": lambda: on_layer(lambda m: m.register_forward_pre_hook(note_rows)),
        "another weight": lambda: on_layer(lambda m: Attribute(m, "weight", torch.zeros(m.weight.shape))),
        "a bias": lambda: on_layer(lambda m: Attribute(m, "bias", torch.zeros(len(m.weight)))),
        "one more": lambda: on_layer(lambda m: SimpleNamespace(remove=partial(m.append(m[0]).pop, -1))),
        "write its weight": lambda: on_layer(lambda m: m.weight.data.add_(1)),
    }[kind]()
    return model


@node("STRING", model="MODEL", run="INT")
def StandInCallLayers(model, run):
    """Outside any pass. It logs how far each linear is from the file's weight."""
    comfy.model_management.load_models_gpu([model])
    for key, weight in load_file(folder_paths.get_full_path("diffusion_models", "small.safetensors")).items():
        if weight.ndim == 2:
            x = torch.randn(2, 3, weight.shape[1], device=model.load_device)
            found, expected = model.get_model_object(f"diffusion_model.{key[:-7]}")(x), x @ weight.to(x).T
            logging.info("%s errs by %.6f", key, (found - expected).norm() / expected.norm())
    return ""
