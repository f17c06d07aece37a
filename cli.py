"""The `quickdit` command."""

import argparse
import logging
import sys
from collections.abc import Sequence

from PIL import Image

from .commands import convert, download, generate, plan, verify

__all__ = ["main"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="quickdit", description="Qwen-Image-2.1 on fused INT8 kernels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (generate, download, verify, convert, plan):
        command = commands.add_parser(module.__name__.split(".")[-1], help=module.__doc__, description=module.__doc__)
        module.describe(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    logging.basicConfig(format="%(message)s")
    try:
        args.run(args)
    except (OSError, ValueError, FloatingPointError, Image.DecompressionBombError) as error:
        print(f"quickdit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
