import argparse
from collections.abc import Callable

from ..engine.selection import ATTENTION_CHOICES, PRECISION_CHOICES


def integer(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, not {text}")
        return int(text)

    return integer


def add_precision_and_attention(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", type=str.lower, choices=PRECISION_CHOICES, default="auto")
    parser.add_argument("--attention", type=str.lower, choices=ATTENTION_CHOICES, default="auto")
