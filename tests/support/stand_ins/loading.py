"""What happens around a loader."""

import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock, patch

from comfy.patcher_extension import WrappersMP

from .plugin import our_module
from .registry import node

_forbidden = ExitStack()


@node("STRING", forbidden="BOOLEAN")
def StandInForbidKernels(forbidden):
    """Every kernel and self-check is reached through one of these two names, wherever it was imported."""
    _forbidden.close()
    package = our_module("nodes").__name__.removesuffix("nodes")
    for module in [module for name, module in list(sys.modules.items()) if forbidden and name.startswith(package)]:
        for name in vars(module).keys() & {"launch_problem", "operations_for"}:
            _forbidden.enter_context(
                patch.object(module, name, Mock(side_effect=RuntimeError("the kernels were touched")))
            )
    return ""


@node("MODEL", model="MODEL", path="STRING", replacement="STRING")
def StandInSecondCopy(model, path, replacement):
    """As for another GPU, perhaps after another file has taken the name."""
    if replacement:
        Path(shutil.copy(replacement, f"{path}.new")).replace(path)
    return model.clone(force_deepcopy=True)


@node("MODEL", model="MODEL", path="STRING", replacement="STRING", in_place="BOOLEAN")
def StandInReplaceFile(model, path, replacement, in_place):
    """While the sampler runs. In place, the replacement must be as long, or a mapped file would crash ComfyUI."""

    def replacing(sample, *args, **kwargs):
        if in_place:
            with Path(path).open("r+b") as file:
                file.write(Path(replacement).read_bytes())
        else:
            Path(shutil.copy(replacement, f"{path}.new")).replace(path)
        return sample(*args, **kwargs)

    model = model.clone()
    model.add_wrapper(WrappersMP.SAMPLER_SAMPLE, replacing)
    return model


@node("STRING", text="STRING", after="LATENT")
def StandInTextAfter(text, after):
    """A loader that takes this text runs after that sampler."""
    return text
