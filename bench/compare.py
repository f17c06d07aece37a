"""Compares QuickDiT's precisions on your own weights and GPU: a step's time and error, or whole pictures."""

import argparse
import logging
import sys
from collections.abc import Sequence

import torch

from ..cli import USERS_MISTAKES, tolerate_narrow_encodings
from ..commands.arguments import add_models_folder, integer, size
from ..commands.model_options import recipe_of
from ..engine.files.model_files import typed_path
from ..engine.formats import DEFAULT, QUANTIZED
from ..engine.log import logger
from ..kernels.gpu import resolve_device
from ..pipeline import model_source
from ..pipeline.jobs import Job, check_job
from ..pipeline.pictures import check_output
from .compare_pictures import compare_pictures

NEED_PICTURES = ("model", "models", "size", "steps", "output")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="compare", description=__doc__)
    parser.add_argument(
        "transformer", nargs="?", type=typed_path, metavar="FILE", help="a Qwen-Image-2.1; best is the bf16 file"
    )
    parser.add_argument(
        "--precision",
        nargs="+",
        type=str.lower,
        choices=list(QUANTIZED),
        default=[DEFAULT.NAME],
        help=f"default: {DEFAULT.NAME}, or with --pictures each that this GPU runs as itself",
    )
    sheet = parser.add_argument_group("pictures")
    sheet.add_argument("--pictures", action="store_true", help="draw a contact sheet; it needs no FILE")
    sheet.add_argument("--model", default=model_source.DEFAULT, help="a name or a folder (default: %(default)s)")
    add_models_folder(sheet)
    sheet.add_argument("--size", type=size, default=(1024, 1024), help="default: 1024")
    sheet.add_argument("--steps", type=integer(2, 1000), default=25, help="default: %(default)s")
    sheet.add_argument(
        "-o", "--output", type=typed_path, default=typed_path("compare.png"), help="default: %(default)s"
    )
    return parser


def _pictures(args: argparse.Namespace, precisions: Sequence[str] | None) -> None:
    check_output(args.output)
    check_job(job := Job("", 0, args.size, (), args.output))
    if (device := resolve_device(None)).type != "cuda":  # before a long download
        logger.warning(f"torch {torch.__version__} sees no NVIDIA GPU. The real model is very slow without one.")
    options = argparse.Namespace(**vars(args) | {"precision": "exact", "attention": "auto", "lora": None})
    compare_pictures(recipe_of(options, unquantized=True), job, precisions, device)


def main(argv: Sequence[str] | None = None) -> None:
    args = (parser := _parser()).parse_args(argv)
    given = {name for name, value in vars(args).items() if value is not parser.get_default(name)}
    if not args.pictures and (stray := [name for name in NEED_PICTURES if name in given]):
        parser.error(f"--{stray[0]} works only with --pictures")
    if not args.pictures and not args.transformer:
        parser.error("give a FILE, or --pictures")
    tolerate_narrow_encodings()
    logging.basicConfig(format="  %(message)s", stream=sys.stdout)
    try:
        if args.pictures:
            _pictures(args, args.precision if "precision" in given else None)
        else:
            from .compare_steps import compare_steps  # only this needs comfy-kitchen

            compare_steps(args.transformer, args.precision)
    except USERS_MISTAKES as error:
        raise SystemExit(f"compare: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
