"""What happens around a loader."""

import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock, patch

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
