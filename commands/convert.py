"""Write a model in a quantized format that stock ComfyUI opens too."""

import argparse

from ..engine.convert import convert
from ..engine.files.model_files import find_files, typed_path
from ..engine.formats.native import WRITERS
from .bars import byte_bar


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=typed_path, help="anything that the loader opens")
    parser.add_argument("destination", type=typed_path, help="a new .safetensors file; it inherits the licence")
    parser.add_argument(
        "--precision", type=str.lower, choices=list(WRITERS), default="int8", help="default: %(default)s"
    )
    parser.add_argument("--sha256", help="refuse a source that has another hash")


def run(args: argparse.Namespace) -> None:
    with byte_bar("converting") as on_progress:
        digest = convert(find_files(args.source), args.destination, args.precision, args.sha256, on_progress)
    print(f"{digest}  {args.destination}")
