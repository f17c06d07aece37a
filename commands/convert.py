"""Write a model as an INT8 ConvRot file, which stock ComfyUI opens too."""

import argparse

from ..engine.convert import PRECISIONS, convert
from ..engine.files.model_files import find_files, typed_path
from .bars import byte_bar


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=typed_path, help="anything that the loader opens")
    parser.add_argument("destination", type=typed_path, help="a new .safetensors file; it inherits the licence")
    parser.add_argument("--precision", type=str.lower, choices=PRECISIONS, default="int8")
    parser.add_argument("--sha256", help="refuse a source that has another hash")


def run(args: argparse.Namespace) -> None:
    with byte_bar("converting") as on_progress:
        digest = convert(find_files(args.source), args.destination, args.sha256, on_progress)
    print(f"{digest}  {args.destination}")
