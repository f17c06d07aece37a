"""Another generation's path on this GPU, as JSON: the full model's error."""

import json
import sys
from pathlib import Path

import torch

from ..engine import load
from ..engine.doctor.tables import Row
from ..engine.qwen_image21.benchmark.workloads import WORKLOADS, Job
from ..engine.qwen_image21.config import Config
from ..engine.qwen_image21.loading import load_denoiser
from ..engine.qwen_image21.model import Model
from ..kernels.gpu import TUNINGS
from ..kernels.operations import fused, twins
from ..tests.support.emulated_nvfp4 import with_instruction
from ..tests.support.measures import relative_error

DEVICE = torch.device("cuda", 0)


def errors(generation: int, path: Path, precisions: list[str]) -> list[Row]:
    """Against `exact` in bf16, beside what the torch twins make of the same quantized weights."""
    job, tuning, rows = Job(WORKLOADS[0], Config(), DEVICE), TUNINGS[generation], []
    expected = job.run(load(path, "exact"))
    torch.cuda.empty_cache()
    for precision in precisions:
        denoiser = load_denoiser(path, precision, ops=fused(tuning))
        on_kernels = relative_error(job.run(Model(denoiser)), expected)
        denoiser.ops = twins(tuning)
        on_twins = relative_error(job.run(Model(denoiser)), expected)
        figures = {"error": on_kernels, "error_on_twins": on_twins, "ratio": on_kernels / on_twins}
        rows.append({"path": f"sm_{generation}", "precision": denoiser.selection.precision.NAME, **figures})
        del denoiser
    return rows


if __name__ == "__main__":
    generation, path, *precisions = sys.argv[1:]
    with torch.inference_mode(), with_instruction():
        print(json.dumps(errors(int(generation), Path(path), precisions)))
