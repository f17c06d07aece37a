"""Runs every measurement on this machine's GPU, and prints Markdown tables."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from datetime import date
from importlib.metadata import version
from pathlib import Path

import torch

from ..engine.qwen_image21.config import Config
from ..kernels.operations import launch_problem
from . import attention, qwen
from .in_comfyui import whole_jobs
from .measure import Row, in_fresh_process
from .random_weights import quantized_by_kitchen, random_weights, write
from .stock import require_cuda_backend

PARTS = ("attention", "ltx", "qwen")


def _machine() -> Row:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return {
        "date": date.today().isoformat(),
        "gpu": torch.cuda.get_device_name(),
        "driver": subprocess.check_output(query, text=True).split()[0],
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        **{package: version(package) for package in ("triton", "comfy-kitchen")},
    }


def markdown(rows: list[Row]) -> str:
    def cell(value: object) -> str:
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    lines = [list(rows[0]), ["---"] * len(rows[0]), *([cell(value) for value in row.values()] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _qwen(config: Config, device: torch.device, scratch: Path) -> Iterator[tuple[str, list[Row]]]:
    bf16_path, int8_path = scratch / "bf16.safetensors", scratch / "int8_convrot.safetensors"
    for weights in ("outlier", "plain"):
        bf16 = random_weights(config, weights == "outlier", device)
        int8 = quantized_by_kitchen(bf16)
        field = qwen.contenders(config, bf16, int8, write(bf16, bf16_path))
        yield f"error on {weights} weights", qwen.errors(config, field, bf16_path, device)
        if weights == "plain":
            yield "speed", qwen.speed(config, field, device)
            write(int8, int8_path)
        del bf16, int8, field
    yield "cold start", qwen.cold_starts(bf16_path, int8_path)
    yield "in ComfyUI", whole_jobs(config, bf16_path, int8_path)
    yield "on the CPU", qwen.on_cpu(bf16_path, int8_path)


def measurements(parts: Sequence[str], device: torch.device, scratch: Path) -> Iterator[tuple[str, list[Row]]]:
    yield "machine", [_machine()]
    if "attention" in parts:
        yield "attention's speed", attention.speed(device)
        yield "attention's error", attention.errors(device)
        yield "attention's memory", attention.memory(device)
    if "ltx" in parts:
        torch.cuda.empty_cache()
        yield from in_fresh_process("ltx").items()
    if "qwen" in parts:
        yield from _qwen(Config(), device, scratch)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("--scratch", type=Path, help="a folder with room for 29 GB of checkpoints")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--json", type=Path, help="also save the results here")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("The benchmark needs an NVIDIA GPU with 80 GB, as it holds the model in four precisions.")
    device = torch.device("cuda", torch.cuda.current_device())
    if problem := launch_problem(device):
        raise SystemExit(f"The fused kernels cannot run: {problem}")
    require_cuda_backend()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch, torch.inference_mode():
        results = {}
        for title, rows in measurements(args.only, device, Path(scratch).resolve()):
            results[title] = rows
            print(f"\n## {title}\n\n{markdown(rows)}", flush=True)
            if args.json:
                args.json.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
