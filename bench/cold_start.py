"""One contender's first 1024² job in a fresh process, printed as JSON."""

import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ..engine import load
from ..engine.doctor.clock import timed_ms
from ..engine.families import open_model_file
from ..engine.files.model_files import find_files
from ..engine.qwen_image21.benchmark.workloads import WORKLOADS, Job
from ..engine.qwen_image21.config import read_config
from ..engine.selection import Choices, checked_selection
from ..kernels.operations import operations_for
from ..tests.support.measures import GIB
from .measure import peak_ram_gib


def main(contender: str, path: Path) -> None:
    device = torch.device("cuda", 0)
    with open_model_file(find_files(path)) as checkpoint:
        config = read_config(checkpoint)
    job = Job(WORKLOADS[0], config, device)
    start, check_s = time.perf_counter(), None
    if contender == "stock":
        from ..engine.qwen_image21.benchmark.stock import Stock

        model: Any = Stock(config, load_file(path, device="cuda"))
    else:
        ops = operations_for(device)  # compiles and loads one kernel
        check_s = (
            timed_ms(partial(checked_selection, Choices(), None, ops, device, torch.bfloat16, config.uses, True)) / 1e3
        )
        model = load(path)
    torch.cuda.synchronize()
    loaded = time.perf_counter()
    job.run(model)
    torch.cuda.synchronize()
    result = {
        "load_s": loaded - start,
        "of_which_self_check_s": check_s,
        "first_step_s": time.perf_counter() - loaded,
        "peak_vram_gib": torch.cuda.max_memory_reserved() / GIB,
        "free_vram_gib": torch.cuda.mem_get_info()[0] / GIB,
        "peak_ram_gib": peak_ram_gib(),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
