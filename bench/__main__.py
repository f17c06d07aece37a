"""Runs every measurement on this machine's GPU, and prints Markdown tables."""

import argparse
import gc
import json
import tempfile
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path

import torch

from ..cli import tolerate_narrow_encodings
from ..engine.doctor.findings import machine
from ..engine.doctor.tables import Row, markdown
from ..engine.qwen_image21.benchmark.workloads import WORKLOADS
from ..engine.qwen_image21.config import Config
from ..kernels.gpu import resolve_device
from ..tests.support.gguf_files import write_random_qwen
from ..tests.support.random_weights import quantized_by_kitchen, random_weights, write
from . import attention, bypass_lora, precisions, qwen
from .backends import require_both_sides_kernels
from .ceilings import shares_of_ceilings
from .edit_again import edit_again
from .in_comfyui import whole_jobs, without_a_compiler
from .measure import in_first_process, in_fresh_process
from .on_ray import batch_on_ray
from .pictures import compare
from .pins_and_cancel import pins_and_cancel
from .rtx_race import rtx_race
from .soak import soak

ON_GPU = (
    *("rtx", "attention", "trained-attention", "ltx", "speed", "errors", "precisions", "bypass", "ceilings"),
    *("cards", "four-bits", "small-cards", "start", "comfyui", "no-compiler", "soak", "families", "clip", "gguf"),
    *("pipeline", "ray"),
)
ON_CPU = ("accuracy", "pictures", "pins", "cpu")
RACE_STOCK = ("speed", "errors", "precisions", "bypass")
READ_BOTH_FILES = ("small-cards", "start", "comfyui", "cpu")
READ_BF16_FILE = ("ceilings", "cards", *RACE_STOCK, *READ_BOTH_FILES)
READ_INT8_FILE = ("four-bits", "gguf", "soak", "no-compiler", "pipeline", "ray", *READ_BOTH_FILES)
PICTURE_SIDE, PICTURE_STEPS = 1024, 25
Tables = Iterator[tuple[str, list[Row]]]


def _side_by_side(
    parts: Sequence[str], config: Config, device: torch.device, bf16_path: Path, int8_path: Path
) -> Tables:
    """It leaves the plain weights in the bf16 file and in the INT8 file, each if a part reads it."""
    races, writes_int8 = (any(part in parts for part in listed) for listed in (RACE_STOCK, READ_INT8_FILE))
    for weights in ["outlier"] * ("errors" in parts) + ["plain"]:
        bf16 = random_weights(config, weights == "outlier", device)
        int8 = quantized_by_kitchen(bf16) if races or writes_int8 else {}
        if set(parts) & set(READ_BF16_FILE):
            write(bf16, bf16_path)
        if weights == "plain" and "ceilings" in parts:
            yield from shares_of_ceilings(config, bf16_path, WORKLOADS, device)
        if races:
            field = qwen.contenders(config, bf16, int8, bf16_path)
            if "errors" in parts:
                yield f"error on {weights} weights", qwen.errors(config, field, bf16_path, device)
            if weights == "plain" and "speed" in parts:
                yield "speed", qwen.speed(config, field, device)
                yield (
                    "an edit, queued again",
                    edit_again(config, field[qwen.PEER].model, bf16_path, WORKLOADS[1], device),
                )
            if weights == "plain" and "precisions" in parts:
                yield "precisions", precisions.beside_stock(config, field[qwen.PEER], bf16_path, device)
            if weights == "plain" and "bypass" in parts:
                yield "a bypass LoRA", bypass_lora.beside_stock(config, int8, bf16_path, device)
            del field
        if weights == "plain" and writes_int8:
            write(int8, int8_path)
        del bf16, int8
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _without_comfyui(parts: Sequence[str], config: Config, device: torch.device, int8_path: Path) -> Tables:
    from .in_pipeline import steps  # diffusers is slow to import
    from .random_pipeline import write_random_pipeline

    if "pipeline" in parts:
        yield "a step in diffusers' pipeline", steps(config, int8_path, device, WORKLOADS[0])
    with tempfile.TemporaryDirectory(dir=int8_path.parent) as folder:
        job = write_random_pipeline(Path(folder), device), int8_path, PICTURE_SIDE, PICTURE_STEPS
        gc.collect()
        torch.cuda.empty_cache()  # the processes below need the card
        if "pipeline" in parts:
            yield "whole pictures on an 8 GiB card", in_fresh_process("capped_pipeline", *job)
        if "ray" in parts:
            yield "a batch on Ray", batch_on_ray(*job)


def measurements(parts: Sequence[str], device: torch.device, scratch: Path, grid: Path | None) -> Tables:
    config, paths = Config(), (scratch / "bf16.safetensors", scratch / "int8_convrot.safetensors")
    yield (
        "machine" if device.type == "cuda" else "machine without a GPU",
        [{"date": str(date.today()), **machine(device)}],
    )
    if "rtx" in parts:
        yield from rtx_race(config, device)
        torch.cuda.empty_cache()
    if "trained-attention" in parts:
        from .trained_attention import on_trained_models  # transformers is slow to import

        yield "attention's error on trained models", on_trained_models(device)
    if "attention" in parts:
        yield "attention's speed", attention.speed(device)
        yield "short attention", attention.on_short_calls(device, attention.cudnn_attention)
        yield "attention's error", attention.errors(device)
        yield "attention's memory", attention.memory(device)
        torch.cuda.empty_cache()
    if "ltx" in parts:
        yield from in_fresh_process("ltx").items()
    if "families" in parts:
        yield from in_fresh_process("family_blocks").items()
    if "clip" in parts:
        yield "a whole LTX clip", in_fresh_process("whole_clip", scratch)
    if "accuracy" in parts:
        from .accuracy import behind_outliers, on_gpt2  # transformers is slow to import

        yield "error on GPT-2", on_gpt2()
        yield "error behind outlier channels", behind_outliers()
    if "pictures" in parts:
        yield "the demo's pictures", compare(grid)
    if "pins" in parts:
        yield from pins_and_cancel()
    if set(parts) & {*READ_BF16_FILE, *READ_INT8_FILE}:
        yield from _side_by_side(parts, config, device, *paths)
    if "cards" in parts:
        yield from precisions.on_other_cards(paths[0])
    if "four-bits" in parts:
        yield "4 bits: memory and load", [in_first_process("four_bit_load", n, paths[1]) for n in (86, 120)]
    if {"pipeline", "ray"} & set(parts):
        yield from _without_comfyui(parts, config, device, paths[1])
    if "gguf" in parts:
        yield "GGUF", in_first_process("gguf_load", write_random_qwen(scratch / "Q4_K.gguf", config), paths[1])
    if "small-cards" in parts:
        yield from in_fresh_process("small_cards", *paths).items()
    if "soak" in parts:
        yield from soak(config, paths[1])
    if "start" in parts:
        yield "cold start", qwen.cold_starts(*paths)
    if "comfyui" in parts:
        yield "in ComfyUI", whole_jobs(config, *paths)
    if "no-compiler" in parts:
        yield "in ComfyUI without a C compiler", without_a_compiler(config, paths[1])
    if "cpu" in parts:
        yield "on the CPU", qwen.on_cpu(*paths)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parts = ON_GPU + ON_CPU
    parser.add_argument("--scratch", type=Path, help="a folder with room for 40 GB of checkpoints")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help=f"{', '.join(ON_CPU)} need no GPU")
    parser.add_argument("--json", type=Path, help="also save the results here, beside any other tables that it has")
    parser.add_argument("--grid", type=Path, help="save the demo model's pictures here")
    tolerate_narrow_encodings()
    args, device = parser.parse_args(), resolve_device(None)
    if set(args.only) & set(ON_GPU):
        require_both_sides_kernels(device)
    results = json.loads(args.json.read_text(encoding="utf-8")) if args.json and args.json.exists() else {}
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch, torch.inference_mode():
        for title, rows in measurements(args.only, device, Path(scratch).resolve(), args.grid):
            results[title] = rows
            print(f"\n## {title}\n\n{markdown(rows)}", flush=True)
            if args.json:
                args.json.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
