"""Say how much GPU memory a job needs. It takes no GPU and no weights."""

import argparse
import json
import re
from typing import Any

import torch

from ..engine.families import open_model_file
from ..engine.files.model_files import find_files, typed_path
from ..engine.log import logger
from ..engine.qwen_image21 import memory
from ..engine.qwen_image21.config import Config, files_precision, read_config
from ..engine.qwen_image21.inputs import MAX_REFERENCES
from ..engine.selection import parse_choices, planned_selection
from ..kernels import attention_workspace
from ..kernels.attention.workspace import HEAD_DIMS, LONGEST
from ..kernels.gpu import OLDEST_GENERATION, tuning_for
from .arguments import add_precision_and_attention, integer

PIXELS_A_TOKEN = 16


def _tokens(text: str) -> int:
    """Of a picture's size."""
    sides = re.fullmatch(r"\s*(\d{1,6})\s*(?:[x*\N{MULTIPLICATION SIGN}]\s*(\d{1,6})\s*)?", text.lower())
    if not sides or min(width := int(sides[1]), height := int(sides[2] or sides[1])) < PIXELS_A_TOKEN:
        raise argparse.ArgumentTypeError(f"must be a size in pixels, such as 1024 or 1280x720, not {text!r}")
    return (width // PIXELS_A_TOKEN) * (height // PIXELS_A_TOKEN)


def _generation(text: str) -> int:
    return integer(OLDEST_GENERATION, 999)(text.lower().removeprefix("sm").removeprefix("_").replace(".", ""))


def describe(parser: argparse.ArgumentParser) -> None:
    kinds, count = parser.add_subparsers(required=True, metavar="KIND"), integer(1, LONGEST)
    attention = kinds.add_parser("attention", help="the workspace of one attention call")
    attention.add_argument("--batch", type=count, default=1)
    attention.add_argument("--heads", type=count, required=True)
    attention.add_argument("--tokens", type=count, required=True, help="of the queries")
    attention.add_argument("--key-tokens", type=count, help="default: as many")
    attention.add_argument("--head-dim", type=int, choices=HEAD_DIMS, default=128)
    attention.set_defaults(plan=_attention)

    model = kinds.add_parser("model", help="weights, prompt cache and activations of Qwen-Image-2.1")
    model.add_argument("file", nargs="?", type=typed_path, help="default: the published model's sizes")
    model.add_argument("--size", type=_tokens, default="1024", help="in pixels, such as 1280x720 (default: 1024)")
    model.add_argument("--references", type=integer(0, MAX_REFERENCES), default=0)
    model.add_argument("--reference-size", type=_tokens, help="default: the picture's")
    model.add_argument("--text-tokens", type=integer(0, LONGEST), default=256, help="default: %(default)s")
    add_precision_and_attention(model)
    model.set_defaults(plan=_model)
    for kind in (attention, model):
        kind.add_argument("--gpu", type=_generation, default=90, help="compute capability, such as 8.6 (default: 9.0)")
        kind.add_argument("--json", action="store_true")


def _attention(args: argparse.Namespace) -> dict[str, Any]:
    sizes = args.batch, args.heads, args.tokens, args.key_tokens or args.tokens, args.head_dim
    workspace = attention_workspace(*sizes, generation=args.gpu)
    regions = [region._asdict() | {"dtype": str(region.dtype).removeprefix("torch.")} for region in workspace.regions]
    return workspace._asdict() | {"regions": regions}


def _model(args: argparse.Namespace) -> dict[str, Any]:
    config, own, dtype, tuning = Config(), None, torch.bfloat16, tuning_for(args.gpu)
    if args.file:
        with open_model_file(find_files(args.file)) as checkpoint:
            config = read_config(checkpoint)
            own = files_precision(checkpoint, config)
    choices, gpu = parse_choices(args.precision, args.attention), f"a GPU of compute capability {args.gpu / 10}"
    precision, attention, reason, notices, _ = planned_selection(choices, own, tuning, gpu)
    for notice in [f"{reason} Choose another with --gpu."] * (choices.precision == "fastest") + notices:
        logger.warning(notice)
    prefix = args.text_tokens + args.references * (args.reference_size or args.size)
    sizes = {
        "weights": sum(memory.part_sizes(config, precision, dtype, tuning)),
        "cache": sum(memory.key_segment_sizes(config, prefix, attention, dtype)),
        "activations": memory.activation_bytes(config, max(args.size, prefix), precision, True, attention, dtype),
    }
    return {"nbytes": sum(sizes.values()), "regions": [{"name": name, "nbytes": n} for name, n in sizes.items()]}


def run(args: argparse.Namespace) -> None:
    plan = args.plan(args)
    if args.json:
        print(json.dumps(plan, indent=1))
        return
    for row in [*plan["regions"], {"name": "total", "nbytes": plan["nbytes"]}]:
        layout = f"  {row['dtype']} {list(row['shape'])} at {row['offset']:,}" if "shape" in row else ""
        print(f"{row['name']:<12}{row['nbytes']:>16,} bytes{row['nbytes'] / 2**30:>8.2f} GiB{layout}")
    if plan.get("groups", 1) > 1:
        print(f"The heads go through it in {plan['groups']:,} groups of {plan['heads_per_group']:,}.")
