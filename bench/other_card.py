"""Another generation's path on this GPU, as JSON: the full model's error or, without a file, its GEMM's rate."""

import json
import sys
from functools import partial
from pathlib import Path

import torch

from ..engine import load
from ..engine.loading import load_denoiser
from ..engine.model import Model
from ..engine.qwen_image21.config import Config
from ..kernels.gemm import Epilogue, kernel
from ..kernels.gpu import TUNINGS
from ..kernels.operations import fused, twins
from .measure import Row, race_ms, repeat
from .workloads import WORKLOADS, Job, relative_error

DEVICE, CALLS, TOKENS = torch.device("cuda", 0), 20, 4096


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
        rows.append({"path": f"sm_{generation}", "precision": denoiser.path.precision, **figures})
        del denoiser
    return rows


def gemm_rates(generation: int, parts: int) -> list[Row]:
    """A block's four products at 1024², with their epilogues, on Gaussian codes. Triton 3.6 takes one of `parts`
    a turn, and later versions two."""
    kernel.PARTS = parts
    config, ops, works, operations = Config(), fused(TUNINGS[generation]), {}, {}
    sizes = 3 * config.width, 2 * config.hidden, config.width, config.width
    for n, use in zip(sizes, config.uses, strict=True):
        a, b = (
            (torch.randn(rows, use.width, device=DEVICE) * 32).clamp(-127, 127).to(torch.int8) for rows in (TOKENS, n)
        )
        scale = torch.full((max(n, TOKENS),), 1e-3, device=DEVICE)
        out = a.new_zeros(TOKENS, n // 2 if use.epilogue is Epilogue.SWIGLU else n, dtype=torch.bfloat16)
        gate = scale.bfloat16() if use.epilogue is Epilogue.ADD_GATED else None
        name = f"{TOKENS} x {use.width} by {n}, {use.epilogue.name.lower()}"
        product = partial(ops.int8_gemm, a, scale, b, scale, out, use.epilogue, gate)
        works[name], operations[name] = partial(repeat, product, CALLS), 2 * TOKENS * use.width * n * CALLS
    ms = race_ms(works, seconds=0.5)
    ms["all four"], operations["all four"] = sum(ms.values()), sum(operations.values())
    return [{"product": name, "parts": parts, "tera_ops": operations[name] / ms[name] / 1e9} for name in ms]


if __name__ == "__main__":
    generation, *arguments = sys.argv[1:]
    with torch.inference_mode():
        rows = (
            errors(int(generation), Path(arguments[0]), arguments[1:])
            if arguments
            else [row for parts in (1, 2) for row in gemm_rates(int(generation), parts)]
        )
    print(json.dumps(rows))
