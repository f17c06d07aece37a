"""The demo model in every precision: how far its pictures move, and a grid of them. On the CPU."""

import statistics
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ..demo import MODEL_PATH, PICTURE_SIDE, prompts
from ..demo.sampling import draw
from ..engine import load
from ..engine.doctor.tables import Row
from ..engine.formats import PRECISIONS
from ..tests.support.demo_prompts import REQUESTS
from ..tests.support.judge import describe
from .measure import psnr_db

STEPS, SHOWN_EVERY = 12, 9
MARGIN, CELL = 60, PICTURE_SIDE + 4


def _grid(pictures: dict[str, Tensor]) -> Image.Image:
    grid = Image.new("RGB", (MARGIN + CELL * len(REQUESTS[::SHOWN_EVERY]), CELL * len(pictures) + 4), "gainsboro")
    for row, (precision, drawn) in enumerate(pictures.items()):
        ImageDraw.Draw(grid).text((6, CELL * row + CELL // 2 - 4), precision, "black")
        for column, pixels in enumerate(drawn[::SHOWN_EVERY]):
            picture = Image.fromarray((pixels * 255).round().byte().contiguous().numpy())
            grid.paste(picture, (MARGIN + CELL * column, CELL * row + 4), picture)
    return grid


def compare(grid_path: Path | None) -> list[Row]:
    requests = [prompts.parse("a {} {} on a {} background".format(*wanted)) for wanted in REQUESTS]
    pictures, rows = {}, []
    for precision in PRECISIONS:
        model = load(MODEL_PATH, precision, device="cpu")
        drawn = pictures[precision] = torch.stack(
            [draw(model, r, None, seed, STEPS) for seed, r in enumerate(requests)]
        )
        right = sum(describe(picture) == wanted for picture, wanted in zip(drawn, REQUESTS, strict=True))
        psnr = statistics.median_high(map(psnr_db, drawn, pictures["exact"]))
        figures = {
            "drawn_as_asked": f"{right} of {len(REQUESTS)}",
            "median_psnr_db": None if precision == "exact" else psnr,
        }
        rows.append({"precision": precision, **figures})
    if grid_path:
        _grid(pictures).save(grid_path, optimize=True)
    return rows
