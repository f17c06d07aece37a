"""`fastest` as one RTX generation loads and runs it, with its instruction emulated, as JSON."""

import json
import sys
from pathlib import Path

import torch

from ..engine.doctor.clock import timed_ms
from ..engine.doctor.tables import Row
from ..engine.qwen_image21.benchmark.workloads import WORKLOADS, Job
from ..engine.qwen_image21.config import Config
from ..engine.qwen_image21.denoiser import Denoiser
from ..engine.qwen_image21.loading import load_denoiser
from ..engine.qwen_image21.model import Model
from ..kernels.gpu import TUNINGS
from ..kernels.operations import fused
from ..kernels.selfcheck import fault_of
from ..tests.support.emulated_nvfp4 import with_instruction
from ..tests.support.measures import GIB


def memory_and_load(generation: int, path: Path) -> Row:
    """The first load compiles the kernels, and checks them under full load. Every load runs the other checks."""
    loaded, job = list[Denoiser](), Job(WORKLOADS[0], Config(), torch.device("cuda", 0))

    def load_s() -> float:
        loaded.clear()
        fault_of.cache_clear()
        return timed_ms(lambda: loaded.append(load_denoiser(path, "fastest", ops=fused(TUNINGS[generation])))) / 1e3

    figures = {"first_load_s": load_s(), "load_s": load_s(), "weights_gib": loaded[0].weights.nbytes / GIB}
    figures["loading_peak_gib"] = torch.cuda.max_memory_allocated() / GIB
    torch.cuda.reset_peak_memory_stats()
    job.run(Model(loaded[0]))
    figures["job_peak_gib"] = torch.cuda.max_memory_allocated() / GIB
    return {"path": f"sm_{generation}", "precision": loaded[0].selection.precision.NAME, **figures}


if __name__ == "__main__":
    with torch.inference_mode(), with_instruction():
        print(json.dumps(memory_and_load(int(sys.argv[1]), Path(sys.argv[2]))))
