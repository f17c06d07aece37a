"""What other nodes can do to a model and QuickDiT does not honour. Ignoring it would give a wrong picture."""

from collections.abc import Iterable
from typing import Any, NoReturn

from ...engine.log import some


def refuse(what: str, names: Iterable[object] = ()) -> NoReturn:
    detail = f" ({listed})" if (listed := some(names)) else ""
    raise RuntimeError(f"QuickDiT does not support {what}{detail}. Remove that node, or use Load Diffusion Model.")


def is_inside_denoiser(path: str) -> bool:
    return path.split(".")[0] == "diffusion_model"


def check_patcher(patcher: Any) -> None:
    routes = {
        "bypass LoRAs, or other code that a node puts into the model": list(patcher.injections),
        "hook LoRAs": [key for patches in patcher.hook_patches.values() for key in patches],
        "weight wrappers": list(patcher.weight_wrapper_patches),
        "object patches": [path for path in patcher.object_patches if is_inside_denoiser(path)],
    }
    for what, names in routes.items():
        if names:
            refuse(what, names)
