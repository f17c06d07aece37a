"""Write a model in a quantized format that ComfyUI's own loader opens too."""

import argparse

from ..engine.convert import convert
from ..engine.files.model_files import find_files, typed_path
from ..engine.formats import DEFAULT, PRECISIONS
from .bars import byte_bar


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=typed_path, help="a model of any family that QuickDiT knows")
    parser.add_argument("destination", type=typed_path, help="a new .safetensors file; it inherits the licence")
    choices = [name for name, precision in PRECISIONS.items() if precision.WRITES]
    parser.add_argument(
        "--precision", type=str.lower, choices=choices, default=DEFAULT.NAME, help="default: %(default)s"
    )
    parser.add_argument("--sha256", help="refuse a source that has another hash")


def run(args: argparse.Namespace) -> None:
    files, precision = find_files(args.source), PRECISIONS[args.precision]
    with byte_bar("converting") as progress:
        digest = convert(files, args.destination, precision, args.sha256, progress)
    print(f"{digest}  {args.destination}")
