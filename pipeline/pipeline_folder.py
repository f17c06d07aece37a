"""What a pipeline's folder must hold. diffusers and transformers would run its code, or make up what it lacks."""

from pathlib import Path

from ..engine.files.checkpoint import open_tensor_file
from ..engine.files.model_files import CONFIG, find_files, read_json

PIPELINE_CLASS, INDEX = "QwenImage21Pipeline", "model_index.json"
COMPONENTS = ("processor", "scheduler", "text_encoder", "vae")  # all but the transformer
# Each with the files that together can replace it.
_NEEDED = {
    f"text_encoder/{CONFIG}": (),
    f"vae/{CONFIG}": (),
    "processor/tokenizer_config.json": (),
    "processor/tokenizer.json": ("processor/vocab.json", "processor/merges.txt"),
}
_WEIGHTS = ("text_encoder/model.safetensors", "vae/diffusion_pytorch_model.safetensors")


def _check_classes(folder: Path) -> None:
    for name, entry in read_json(folder / INDEX).items():
        match name, entry:
            case "scheduler", ["diffusers", str(kind)] if kind.endswith("Scheduler"):
                pass
            case "processor" | "text_encoder" | "vae", ["diffusers" | "transformers", str()]:
                pass
            case _ if name in COMPONENTS:
                raise ValueError(f"{folder / INDEX} gives the {name} as {entry}. QuickDiT runs no code from a model")


def _check_weights(folder: Path) -> None:
    """Even with `use_safetensors`, both libraries unpickle what an index, a config or an adapter names."""
    encoder = folder / "text_encoder"
    if read_json(encoder / CONFIG).get("transformers_weights") or (encoder / "adapter_config.json").exists():
        raise ValueError(f"{encoder} names an adapter or other weights, which QuickDiT does not open. Use Qwen's own")
    for name in _WEIGHTS:
        if not (found := [x for x in (folder / name, folder / f"{name}.index.json") if x.exists()]):
            raise FileNotFoundError(f"{folder} lacks {name} or its shards' index. Download the whole pipeline")
        for path in (path for model in found for path in find_files(model).weights):
            open_tensor_file(path, str(path)).close()


def check_folder(folder: Path) -> None:
    if (found := read_json(folder / INDEX).get("_class_name")) != PIPELINE_CLASS:
        raise ValueError(f"{folder} holds a {found}, and generate runs only a {PIPELINE_CLASS}")
    if missing := [name for name in COMPONENTS if not (folder / name).is_dir()]:
        raise FileNotFoundError(f"{folder} lacks the folders {', '.join(missing)}. Download the whole pipeline")
    for name, others in _NEEDED.items():
        if not (folder / name).is_file() and not (others and all((folder / x).is_file() for x in others)):
            raise FileNotFoundError(f"{folder} lacks {name}. Download the whole pipeline")
    _check_classes(folder)
    _check_weights(folder)


def own_steps(folder: Path) -> int | None:
    """Turbo's pipeline has a schedule, which diffusers follows whatever number it is given."""
    sigmas = read_json(folder / INDEX).get("sample_sigmas") or []
    if not isinstance(sigmas, list) or not all(isinstance(sigma, int | float) for sigma in sigmas):
        raise ValueError(f"sample_sigmas in {folder / INDEX} must be a list of numbers, not {str(sigmas)[:40]}")
    return len(sigmas) or None
