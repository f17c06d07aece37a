"""One batch of `generate --prompts` without Ray, and on two of Ray's workers that share the card."""

import subprocess
import tempfile
import time
from pathlib import Path

from ..engine.doctor.tables import Row
from ..pipeline.pictures import record_of
from ..pipeline.recipe import pinned_file, pinned_pipeline
from ..tests.support.batches import COMMAND, contents, write_prompts
from .measure import sampled_peak, used_vram_gib

PICTURES, WORKERS = 10, 2
WAYS = {"without Ray": [], f"Ray, {WORKERS} workers": ["--ray", "local", "--workers", str(WORKERS)]}


def _run(command: list[str], folder: Path) -> Row:
    """`later_picture_s` leaves out each worker's first picture, and with it the start and the loading."""
    before, start = used_vram_gib(), time.perf_counter()
    with sampled_peak(used_vram_gib) as vram:  # in the checkout, our `kernels` would shadow Hugging Face's
        status = subprocess.call([*command, "-o", str(folder)], cwd=folder.parent, stdout=subprocess.DEVNULL)
    seconds, paths = time.perf_counter() - start, list(folder.glob("*.png"))
    ends = sorted(path.stat().st_mtime for path in paths)[WORKERS - 1 :]
    return {
        "exit_status": status,
        "pictures": len(paths),
        "command_s": seconds,
        "later_picture_s": (ends[-1] - ends[0]) / (len(ends) - 1) if ends[1:] else None,
        "card_vram_gib": vram[0] - before,
        "with_tiled_vae": sum((record_of(path) or {})["ran"]["tiled_vae"] for path in paths),
    }


def batch_on_ray(pipeline: Path, transformer: Path, side: int, steps: int) -> list[Row]:
    pinned_pipeline(pipeline), pinned_file(transformer)  # so that neither command pays for hashing
    rows, drawn = [], []
    with tempfile.TemporaryDirectory() as temporary:
        write_prompts(prompts := Path(temporary, "prompts.jsonl"), PICTURES)
        options = {"prompts": prompts, "model": pipeline, "transformer": transformer, "size": side, "steps": steps}
        command = [*COMMAND, "generate", *(f"--{name}={value}" for name, value in options.items())]
        for index, (way, its_options) in enumerate(WAYS.items()):
            (folder := Path(temporary, str(index))).mkdir()
            row = _run([*command, *its_options], folder)
            drawn.append({name: content for name, content in contents(folder).items() if name.endswith(".png")})
            equal = len(drawn[-1].items() & drawn[0].items())
            rows.append({"batch": way, **row, "with_the_bytes_of_the_first_batch": equal if index else None})
    return rows
