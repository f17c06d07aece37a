"""`fastest` as one RTX generation loads and runs it, with its instruction emulated, as JSON."""

import json
import sys
from functools import partial
from pathlib import Path

import torch

from ..engine.doctor.clock import timed_ms
from ..engine.doctor.tables import Row
from ..engine.qwen_image21.benchmark.workloads import WORKLOADS, Job
from ..engine.qwen_image21.config import Config
from ..engine.qwen_image21.loading import load_denoiser
from ..engine.qwen_image21.model import Model
from ..kernels.gpu import TUNINGS
from ..kernels.operations import fused
from ..tests.support.emulated_nvfp4 import with_instruction
from ..tests.support.measures import GIB


def memory_and_load(generation: int, path: Path) -> Row:
    """The time has the self-check in it, and the compiling of any kernel that is not yet cached."""
    loaded, job = [], Job(WORKLOADS[0], Config(), torch.device("cuda", 0))
    load = partial(load_denoiser, path, "fastest", ops=fused(TUNINGS[generation]))
    figures = {"load_s": timed_ms(lambda: loaded.append(load())) / 1e3, "weights_gib": loaded[0].weights.nbytes / GIB}
    figures["loading_peak_gib"] = torch.cuda.max_memory_allocated() / GIB
    torch.cuda.reset_peak_memory_stats()
    job.run(Model(loaded[0]))
    figures["job_peak_gib"] = torch.cuda.max_memory_allocated() / GIB
    return {"path": f"sm_{generation}", "precision": loaded[0].selection.precision.NAME, **figures}


if __name__ == "__main__":
    with torch.inference_mode(), with_instruction():
        print(json.dumps(memory_and_load(int(sys.argv[1]), Path(sys.argv[2]))))
