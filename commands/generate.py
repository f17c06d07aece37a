"""Draw a small picture with the built-in demo model."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from tqdm import tqdm

from ..demo import MODEL_PATH, PICTURE_SIDE, prompts
from ..demo.sampling import draw
from ..engine.files.model_files import typed_path
from ..engine.qwen_image21.loading import load
from .arguments import add_precision_and_attention, integer


def describe(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"It knows {prompts.VOCABULARY}."
    parser.add_argument("prompt", help='such as "a red circle on a white background", or "make it blue" in an edit')
    parser.add_argument("-o", "--output", type=typed_path, default="out.png", help="default: %(default)s")
    parser.add_argument("--reference", type=typed_path, help="a picture to edit; it is cropped and scaled to fit")
    parser.add_argument("--seed", type=integer(0, 2**64 - 1), default=0, help="default: %(default)s")
    parser.add_argument("--steps", type=integer(1, 1000), default=25, help="default: %(default)s")
    add_precision_and_attention(parser)


def _in_8_bits(grey: Image.Image) -> Image.Image:
    """From 16 bits. Pillow's own conversion makes every value above 255 white."""
    values = np.array(grey)
    alpha = np.where(values == grey.info.get("transparency", -1), 0, 255)
    return Image.fromarray(np.dstack([values >> 8, alpha]).astype(np.uint8))


def _read_picture(path: Path) -> torch.Tensor:
    with Image.open(path) as picture:
        upright = ImageOps.exif_transpose(picture)
    if upright.mode.startswith("I;16") or (upright.mode == "I" and picture.format in ("PNG", "PPM")):
        upright = _in_8_bits(upright)
    elif upright.mode in ("I", "F"):
        raise ValueError(f"{path} holds 32-bit grey values, and does not say which is white. Save it as a PNG")
    return torch.from_numpy(np.array(ImageOps.fit(upright.convert("RGBA"), (PICTURE_SIDE, PICTURE_SIDE)))) / 255


def _write_picture(pixels: torch.Tensor, path: Path) -> None:
    picture = Image.fromarray((pixels * 255).round().byte().contiguous().numpy())
    if path.suffix.lower() in (".jpg", ".jpeg"):
        picture = picture.convert("RGB")  # what is transparent is already white
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # so that a failure leaves the old file whole
        picture.save(Path(folder, path.name))
        Path(folder, path.name).replace(path)


def run(args: argparse.Namespace) -> None:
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
