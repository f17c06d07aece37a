"""Finds models among the files that ComfyUI lists, and nowhere else: a workflow is a stranger's input."""

from pathlib import Path

import folder_paths

from ...engine.files.model_files import is_macos_sidecar

FOLDER = "diffusion_models"


def listed_models() -> dict[str, str]:
    """ComfyUI's names, by their spelling with forward slashes."""
    names = folder_paths.get_filename_list(FOLDER)
    return {name.replace("\\", "/"): name for name in names if not is_macos_sidecar(Path(name).name)}


def find_model(unet_name: str) -> Path:
    """With either slash, since workflows travel between systems. A folder of shards may be named as a whole."""
    wanted, listed = str(unet_name).strip().replace("\\", "/").rstrip("/"), listed_models()
    if wanted in listed:
        return Path(folder_paths.get_full_path_or_raise(FOLDER, listed[wanted]))
    for name, spelling in listed.items():
        if name.rpartition("/")[0] in (wanted, f"{wanted}/transformer") and wanted:
            return Path(folder_paths.get_full_path_or_raise(FOLDER, spelling)).parent
    raise FileNotFoundError(f"{wanted!r} is not in ComfyUI's {FOLDER} folders. Put the file there, or pick another.")


def place_of(target: str) -> Path:
    """Where a download is already, or else where it belongs. `target` is below `models`."""
    folder, name = target.split("/", 1)
    roots = [Path(root) for root in folder_paths.get_folder_paths(folder)]
    roots.sort(key=lambda root: root.name == "unet")  # ComfyUI lists this former name first
    return next((root / name for root in roots if (root / name).exists()), roots[0] / name)
