"""The `quickdit` command."""

import argparse
import io
import logging
import sys
from collections.abc import Sequence

import torch
from PIL import Image

from . import __version__
from .commands import convert, doctor, download, generate, plan, verify
from .kernels.selfcheck import KernelFault

__all__: list[str] = []

USERS_MISTAKES = (
    *(OSError, ValueError, FloatingPointError, ModuleNotFoundError),
    *(KernelFault, torch.OutOfMemoryError, Image.DecompressionBombError),
)


def tolerate_narrow_encodings() -> None:
    """Windows pipes output in the local code page, which may lack a letter of a path. stderr escapes those already."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="quickdit", description="Qwen-Image-2.1 on fused quantized kernels.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (generate, download, verify, convert, doctor, plan):
        command = commands.add_parser(module.__name__.split(".")[-1], help=module.__doc__, description=module.__doc__)
        module.describe(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    tolerate_narrow_encodings()
    args = _parser().parse_args(argv)
    logging.basicConfig(format="%(message)s")
    try:
        args.run(args)
    except USERS_MISTAKES as error:
        print(f"quickdit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
