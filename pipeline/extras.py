"""The optional extras of `pyproject.toml`, each with the modules that it brings."""

from importlib.util import find_spec

MODULES = {"pipeline": ("diffusers", "transformers", "accelerate", "peft", "torchvision"), "ray": ("ray",)}


def require_extra(extra: str) -> None:
    if missing := [name for name in MODULES[extra] if not find_spec(name)]:
        raise ModuleNotFoundError(f'This needs {", ".join(missing)}. Run: pip install "quickdit[{extra}]"')
