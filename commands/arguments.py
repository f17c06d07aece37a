import argparse
from collections.abc import Callable
from pathlib import Path

from ..engine.files.model_files import typed_path
from ..engine.selection import ATTENTION_CHOICES, PRECISION_CHOICES
from ..pipeline.jobs import Size, parse_size

_ROOT = Path(__file__).absolute().parents[1]
_MODELS = _ROOT.parents[1] / "models" if _ROOT.parent.name == "custom_nodes" else Path("models")

Options = argparse._ActionsContainer  # a parser, or a group of its options


def integer(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, not {text}")
        return int(text)

    return integer


def size(text: str) -> Size:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def add_models_folder(parser: Options) -> None:
    parser.add_argument("--models", type=typed_path, default=_MODELS, help="where downloads go (default: %(default)s)")


def add_precision_and_attention(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", type=str.lower, choices=PRECISION_CHOICES, default="auto")
    parser.add_argument("--attention", type=str.lower, choices=ATTENTION_CHOICES, default="auto")
