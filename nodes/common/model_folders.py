"""Finds models among the files that ComfyUI lists, and nowhere else: a workflow is a stranger's input."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import folder_paths

from ...engine.files.model_files import GGUF_SUFFIX, is_macos_sidecar
from ...engine.files.tensor_file import SUFFIXES

FOLDER, CHECKPOINTS = "diffusion_models", "checkpoints"


def _listings() -> Iterator[tuple[str, str, Iterable[str]]]:
    """Each one's folder, what we put before its names, and those names. The earlier of two namesakes counts."""
    yield FOLDER, "", folder_paths.get_filename_list(FOLDER)
    found = (name for root in folder_paths.get_folder_paths(FOLDER) for name in folder_paths.recursive_search(root)[0])
    yield FOLDER, "", sorted(folder_paths.filter_files_extensions(found, [GGUF_SUFFIX]))  # ComfyUI lists none
    checkpoints = folder_paths.get_filename_list(CHECKPOINTS)
    yield CHECKPOINTS, f"{CHECKPOINTS}/", folder_paths.filter_files_extensions(checkpoints, SUFFIXES)


def _models() -> Iterator[tuple[str, str, str]]:
    """The name that the loader offers, with the folder and the name that ComfyUI knows the file by."""
    for folder, prefix, names in _listings():
        yield from ((prefix + name, folder, name) for name in names if not is_macos_sidecar(Path(name).name))


def listed_models() -> list[str]:
    return list(dict.fromkeys(offered for offered, _, _ in _models()))


def find_model(unet_name: str) -> Path:
    """With either slash, since workflows travel between systems. A folder of shards may be named as a whole."""
    wanted = str(unet_name).strip().replace("\\", "/").rstrip("/")
    for offered, folder, name in _models():
        if wanted in (offered.replace("\\", "/"), name.replace("\\", "/")):  # the second as Load Checkpoint has it
            return Path(folder_paths.get_full_path_or_raise(folder, name))
    for offered, folder, name in _models():
        parent = offered.replace("\\", "/").rpartition("/")[0]
        if parent in (wanted, f"{wanted}/transformer") and wanted and Path(name).parent.name:
            return Path(folder_paths.get_full_path_or_raise(folder, name)).parent
    raise FileNotFoundError(
        f"{wanted!r} is not in ComfyUI's {FOLDER} folders, nor among the safetensors files in {CHECKPOINTS}. "
        f"Put the file in {FOLDER}, or pick another."
    )


def is_in_checkpoints(path: Path) -> bool:
    return any(path.is_relative_to(root) for root in folder_paths.get_folder_paths(CHECKPOINTS))


def place_of(target: str) -> Path:
    """Where a download is already, or else where it belongs. `target` is below `models`."""
    folder, name = target.split("/", 1)
    roots = [Path(root) for root in folder_paths.get_folder_paths(folder)]
    roots.sort(key=lambda root: root.name == "unet")  # ComfyUI lists this former name first
    return next((root / name for root in roots if (root / name).exists()), roots[0] / name)
