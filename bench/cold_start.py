"""One contender's first 1024² job in a fresh process, printed as JSON."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ..engine import load
from ..engine.files.checkpoint import open_checkpoint
from ..engine.files.model_files import find_files
from ..engine.qwen_image21.config import read_config
from .measure import GIB, peak_ram_gib
from .workloads import WORKLOADS, Job


def main(contender: str, path: Path) -> None:
    device = torch.device("cuda")
    with open_checkpoint(find_files(path)) as checkpoint:
        config = read_config(checkpoint)
    job = Job(WORKLOADS[0], config, device)
    start = time.perf_counter()
    if contender == "stock":
        from .stock import Stock

        model: Any = Stock(config, load_file(path, device="cuda"))
    else:
        model = load(path)
    torch.cuda.synchronize()
    loaded = time.perf_counter()
    job.run(model)
    torch.cuda.synchronize()
    result = {
        "load_s": loaded - start,
        "first_step_s": time.perf_counter() - loaded,
        "peak_vram_gib": torch.cuda.max_memory_reserved() / GIB,
        "free_vram_gib": torch.cuda.mem_get_info()[0] / GIB,
        "peak_ram_gib": peak_ram_gib(),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
