"""`scripts/compare.py --pictures`: fixed prompts in `exact` and in each precision, as a contact sheet and a table."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image

from .. import __version__
from ..engine.doctor.findings import machine
from ..engine.doctor.tables import Row, markdown
from ..engine.families import open_model_file
from ..engine.files.model_files import find_files
from ..engine.formats import QUANTIZED
from ..engine.hub.catalog import identify_pin
from ..engine.log import logger
from ..engine.qwen_image21.config import read_config
from ..engine.selection import Choices, planned_selection
from ..kernels.gpu import CPU, generation_of, name_of, tuning_for
from ..pipeline import pictures
from ..pipeline.jobs import Job
from ..pipeline.recipe import Recipe
from .contact_sheet import Cell, contact_sheet
from .measure import psnr_db
from .picture_column import EDIT, EDITED, PROMPTS, Column, Drawn, draw_column

EXACT = "exact"


def _running_as_themselves(device: torch.device) -> list[str]:
    """By the GPU's table alone. Loading a kernel here would take VRAM from the processes that draw."""
    tuning = tuning_for(generation_of(device)) if device.type == "cuda" else CPU
    return [name for name in QUANTIZED if name == planned_selection(Choices(name), None, tuning).precision.NAME]


def _pixels(picture: Image.Image) -> torch.Tensor:
    """As the sheet shows it. An alpha channel that is 255 everywhere would raise the PSNR."""
    return torch.from_numpy(np.array(pictures.on_white(picture)) / 255)


def _row(prompt: str, precision: str, drawn: Drawn, exact: Drawn) -> Row:
    psnr = None
    if drawn.picture and exact.picture and drawn is not exact:
        psnr = psnr_db(_pixels(drawn.picture), _pixels(exact.picture))
    figures = {"psnr_db": psnr, "step_ms": drawn.step_ms, "fault": drawn.fault}
    return {"prompt": prompt, "precision": precision, "ran_as": drawn.ran_as, **figures}


def _cell(drawn: Drawn, row: Row) -> Cell:
    if not drawn.picture:
        return Cell(None, f"Failed: {drawn.fault}")
    psnr = "" if row["psnr_db"] is None else f"PSNR {row['psnr_db']:.1f} dB, "
    return Cell(pictures.on_white(drawn.picture), f"{drawn.ran_as}: {psnr}{drawn.step_ms:.1f} ms a step")


def _heading(recipe: Recipe, size: tuple[int, int], device: torch.device) -> str:
    path, sha256 = recipe.transformer
    return (
        f"QuickDiT {__version__} on {name_of(device)}, torch {torch.__version__}. "
        f"{size[0]}x{size[1]}, {recipe.steps} steps. PSNR is to {EXACT}.\n"
        f"Transformer: {identify_pin(sha256) or path.name}, SHA-256 {sha256[:12]}"
    )


def _doubts(recipe: Recipe) -> Iterator[str]:
    with open_model_file(find_files(recipe.transformer.path)) as checkpoint:
        layers = read_config(checkpoint).layer_shapes()
        if any(checkpoint.options(layer) or checkpoint.is_decoded(f"{layer}.weight") for layer in layers):
            yield f"The file is quantized, so {EXACT} shares its rounding and is no reference. Give the bf16 file."


def _notices(columns: dict[str, Column]) -> list[str]:
    """Each once, with the precisions that gave it."""
    told = dict.fromkeys(notice for column in columns.values() for notice in column.notices)
    return [f"{', '.join(name for name in columns if notice in columns[name].notices)}: {notice}" for notice in told]


def compare_pictures(recipe: Recipe, job: Job, precisions: Sequence[str] | None, device: torch.device) -> None:
    """`job` gives the pictures' size and the sheet's path."""
    assert job.size
    for doubt in (notes := list(_doubts(recipe))):
        logger.warning(doubt)
    columns, reference = dict[str, Column](), None
    for precision in dict.fromkeys([EXACT, *(precisions or _running_as_themselves(device))]):
        print(f"Drawing in {precision}", flush=True)
        columns[precision] = draw_column(recipe._replace(precision=precision), job, reference)
        if not reference and (reference := columns[precision].drawn[EDITED].picture):
            notes.append(f'Every picture in the row "{EDIT}" starts from the picture "{EDITED}" of {precision}.')

    rows, cells = [], dict[str, Sequence[Cell]]()
    for name, prompt in PROMPTS.items():
        drawn = {precision: column.drawn[name] for precision, column in columns.items()}
        rows += (its_rows := [_row(name, precision, its, drawn[EXACT]) for precision, its in drawn.items()])
        cells[f"{name}\n{prompt}"] = list(map(_cell, drawn.values(), its_rows))
    heading, footnotes = _heading(recipe, job.size, device), "\n".join(notes + _notices(columns))
    print("", heading, markdown([machine(device)]), markdown(rows), footnotes, sep="\n\n", flush=True)
    if all(row["fault"] for row in rows):
        raise ValueError("every picture failed, so there is no sheet. The table says why")
    sheet = contact_sheet(heading, list(columns), cells, footnotes, job.size).convert("RGBA")
    record = {"version": __version__, "heading": heading, "rows": rows}
    pictures.write_whole(pictures.encode(sheet, pictures.format_of(job.output), record), job.output)
    print(f"\n{job.output}")
