"""The `quickdit` command."""

import argparse
import logging
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from tqdm import tqdm

from .demo import MODEL_PATH, PICTURE_SIDE, prompts
from .demo.sampling import draw
from .engine.loading import ATTENTIONS, PRECISIONS, load

__all__ = ["main"]


def _integer(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, not {text}")
        return int(text)

    return integer


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="quickdit", description="Qwen-Image-2.1 on fused INT8 kernels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = f"draw a {PICTURE_SIDE} x {PICTURE_SIDE} picture with the built-in demo model"
    generate = commands.add_parser("generate", help=about, description=f"{about}. It knows {prompts.VOCABULARY}.")
    generate.add_argument("prompt", help='such as "a red circle on a white background", or "make it blue" in an edit')
    generate.add_argument("-o", "--output", type=_path, default="out.png", help="default: %(default)s")
    generate.add_argument("--reference", type=_path, help="a picture to edit; it is cropped and scaled to fit")
    generate.add_argument("--seed", type=_integer(0, 2**64 - 1), default=0, help="default: %(default)s")
    generate.add_argument("--steps", type=_integer(1, 1000), default=25, help="default: %(default)s")
    generate.add_argument("--precision", type=str.lower, choices=PRECISIONS, default="auto")
    generate.add_argument("--attention", type=str.lower, choices=ATTENTIONS, default="auto")
    generate.set_defaults(run=_generate)
    return parser


def _read_picture(path: Path) -> torch.Tensor:
    with Image.open(path) as picture:
        upright = ImageOps.exif_transpose(picture).convert("RGBA")
    return torch.from_numpy(np.array(ImageOps.fit(upright, (PICTURE_SIDE, PICTURE_SIDE)))) / 255


def _write_picture(pixels: torch.Tensor, path: Path) -> None:
    picture = Image.fromarray((pixels * 255).round().byte().contiguous().numpy())
    if path.suffix.lower() in (".jpg", ".jpeg"):
        picture = picture.convert("RGB")  # what is transparent is already white
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # so that a failure leaves the old file whole
        picture.save(Path(folder, path.name))
        Path(folder, path.name).replace(path)


def _generate(args: argparse.Namespace) -> None:
    if Image.registered_extensions().get(args.output.suffix.lower()) not in Image.SAVE or args.output.is_dir():
        raise ValueError(f"{args.output} must name a picture file, such as out.png")
    if not args.output.parent.is_dir():
        raise FileNotFoundError(f"the folder {args.output.parent} does not exist")
    request = prompts.parse(args.prompt)
    if request.notice:
        print(request.notice, file=sys.stderr)
    reference = _read_picture(args.reference) if args.reference else None
    model = load(MODEL_PATH, args.precision, args.attention)
    print(f"Demo model: {model}", file=sys.stderr)
    with tqdm(total=args.steps, unit="step") as bar:
        pixels = draw(model, request, reference, args.seed, args.steps, bar.update)
    _write_picture(pixels, args.output)
    print(args.output)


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
