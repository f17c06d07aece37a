"""The optional extras of `pyproject.toml`, each with its packages and their oldest versions."""

import re
import sys
from importlib import metadata

Version = tuple[int, ...]

EXTRAS: dict[str, dict[str, Version]] = {
    "pipeline": {"diffusers": (0, 43), "transformers": (5, 27), "accelerate": (), "peft": (), "torchvision": ()},
    "ray": {"ray": (2, 61)},
}


def _has(package: str, oldest: Version) -> bool:
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version(package)))) >= oldest
    except metadata.PackageNotFoundError:
        return False


def require_extra(extra: str) -> None:
    if missing := [
        f"{package}>={'.'.join(map(str, oldest))}" if oldest else package
        for package, oldest in EXTRAS[extra].items()
        if not _has(package, oldest)
    ]:
        # By their own names: QuickDiT is not on PyPI, where its name may be a stranger's.
        command = " ".join([f'"{sys.executable}" -m pip install', *(f'"{package}"' for package in missing)])
        raise ModuleNotFoundError(f"This needs packages that are missing or too old. To install them, run: {command}")
