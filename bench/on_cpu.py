"""Converts a file or loads it for the CPU in a fresh process, and prints time and RAM as JSON."""

import json
import sys
import time
from pathlib import Path

from .. import cli
from ..engine import load
from .measure import peak_ram_gib


def main(task: str, path: Path) -> None:
    start = time.perf_counter()
    if task == "convert":
        cli.main(["convert", str(path), str(converted := path.with_name("converted.safetensors"))])
        converted.unlink()
    else:
        load(path, device="cpu")
    print(json.dumps({"seconds": time.perf_counter() - start, "peak_ram_gib": peak_ram_gib()}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
