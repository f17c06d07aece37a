"""The options that choose `generate`'s model, and the downloads and hashing that they lead to."""

import argparse
import re
import sys
from functools import partial
from pathlib import Path

from ..demo import MODEL_PATH
from ..engine.files.checkpoint import open_tensor_file
from ..engine.files.model_files import typed_path
from ..engine.hub import catalog
from ..engine.log import logger
from ..pipeline.extras import require_extra
from ..pipeline.model_source import find_model
from ..pipeline.pipeline_folder import own_steps
from ..pipeline.recipe import Recipe, pinned_file, pinned_pipeline
from .arguments import Options, add_models_folder
from .bars import byte_bar
from .download import fetch_into


def _lora(text: str) -> tuple[Path, float]:
    if parts := re.fullmatch(r"(.+):\s*([-+]?(?:\d{1,6}[.,]?\d*|[.,]\d+))\s*", text.strip().strip('"')):
        return typed_path(parts[1]), float(parts[2].replace(",", "."))
    return typed_path(text), 1.0


def add_model_options(parser: Options) -> None:
    parser.add_argument("--model", help=f"{' or '.join(catalog.pipelines())}, or a folder with diffusers' pipeline")
    parser.add_argument("--transformer", type=typed_path, metavar="FILE", help="default: the folder's, or pinned INT8")
    parser.add_argument("--lora", type=_lora, action="append", metavar="FILE[:STRENGTH]", help="may be repeated")
    add_models_folder(parser)


def _check_lora(path: Path) -> None:
    """Before a long download. diffusers would unpickle a file of any other name."""
    if path.suffix != ".safetensors":
        raise ValueError(f"a LoRA's name must end in .safetensors, as in ink.safetensors:0.8, and {path.name} does not")
    open_tensor_file(path, path.name).close()


def recipe_of(args: argparse.Namespace, unquantized: bool = False) -> Recipe:
    """unquantized: a transformer that must be downloaded is the pipeline's own, in bf16."""
    if args.model is None:
        return Recipe(pinned_file(MODEL_PATH), args.precision, args.attention, args.steps)
    require_extra("pipeline")
    for path, _ in (loras := args.lora or []):
        _check_lora(path)
    folder, source = find_model(args.model, args.transformer, partial(print, file=sys.stderr), unquantized)
    transformer = source if isinstance(source, Path) else fetch_into(args.models, source)
    if (steps := own_steps(folder) or args.steps) != args.steps:
        logger.warning(f"This pipeline has its own schedule of {steps} steps, so --steps does not count.")
    with byte_bar("hashing") as on_progress:
        return Recipe(
            pinned_file(transformer, on_progress),
            args.precision,
            args.attention,
            steps,
            pinned_pipeline(folder, on_progress),
            tuple((pinned_file(path, on_progress), strength) for path, strength in loras),
        )
