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
from .workloads import WORKLOADS, Job

GIB = 2**30


def peak_ram_gib(process: int | str = "self") -> float | None:
    """Linux only. Unlike getrusage's, this peak does not start from the parent process's."""
    status = Path(f"/proc/{process}/status")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / GIB if status.exists() else None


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
