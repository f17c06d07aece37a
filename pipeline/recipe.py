"""What all the pictures of one command share: the model's files, by hash, and how to run them."""

from pathlib import Path
from typing import NamedTuple

from ..engine.files.model_files import find_files
from ..engine.hub.hashes import combined, sha256_of_each
from ..engine.hub.pins import check_pin
from ..engine.log import OnProgress, unreported
from .pictures import Record
from .pipeline_folder import COMPONENTS, INDEX


class Pinned(NamedTuple):
    path: Path
    sha256: str


def pinned_file(path: Path, on_progress: OnProgress = unreported) -> Pinned:
    return Pinned(path.absolute(), check_pin(find_files(path), None, on_progress).sha256)


def pinned_pipeline(folder: Path, on_progress: OnProgress = unreported) -> Pinned:
    paths = [folder / INDEX, *(x for name in COMPONENTS for x in (folder / name).glob("[!.]*") if x.is_file())]
    digests = {path.relative_to(folder).as_posix(): x for path, x in sha256_of_each(paths, on_progress).items()}
    return Pinned(folder.absolute(), combined(digests))


class Recipe(NamedTuple):
    transformer: Pinned
    precision: str
    attention: str
    steps: int
    pipeline: Pinned | None = None  # None for the demo
    loras: tuple[tuple[Pinned, float], ...] = ()  # each with its strength

    def settings(self) -> Record:
        """Without paths, which do not change a picture and may be private."""
        return {
            "steps": self.steps,
            "precision": self.precision,
            "attention": self.attention,
            "transformer_sha256": self.transformer.sha256,
            "pipeline_sha256": self.pipeline and self.pipeline.sha256,
            "loras": [{"sha256": lora.sha256, "strength": strength} for lora, strength in self.loras],
        }

    def file_names(self) -> Record:
        return {"transformer": self.transformer.path.name, "loras": [lora.path.name for lora, _ in self.loras]}

    def require_its_files(self) -> None:
        """For another machine. The demo is part of the package, wherever that is."""
        if not self.pipeline:
            return
        files = [self.transformer, *(lora for lora, _ in self.loras)]
        for wanted, pinned in [(self.pipeline, pinned_pipeline), *((file, pinned_file) for file in files)]:
            if not wanted.path.exists():
                raise FileNotFoundError(f"it cannot see {wanted.path}. Every machine needs the model at the same path")
            if pinned(wanted.path) != wanted:
                raise ValueError(f"its {wanted.path} has other bytes than the caller's. Copy it again")
