"""Say how much GPU memory a job needs. It takes no GPU and no weights."""

import argparse
import json
from typing import Any

import torch

from ..engine import layer_plan
from ..engine.families import QWEN_IMAGE_21, open_model_file
from ..engine.family_memory import Sizes, activation_bytes, file_sizes, ltx_25_sizes
from ..engine.files.model_files import find_files, typed_path
from ..engine.formats.precision import Precision
from ..engine.geometry import Geometry
from ..engine.known_family import known_family
from ..engine.log import logger
from ..engine.qwen_image21 import memory
from ..engine.qwen_image21.config import Config, files_precision, read_config
from ..engine.qwen_image21.inputs import MAX_REFERENCES
from ..engine.selection import Selection, parse_choices, planned_selection
from ..kernels import attention_workspace
from ..kernels.attention.workspace import HEAD_DIMS, LONGEST
from ..kernels.gpu import OLDEST_GENERATION, tuning_for
from .arguments import add_precision_and_attention, integer, size

MOST_FRAMES = 100_000
PUBLISHED = ("qwen-image-2.1", "ltx-2.5")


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

    model = kinds.add_parser("model", help="weights, prompt cache and activations of a picture or a clip")
    model.add_argument("file", nargs="?", type=typed_path, help="a model of any family that QuickDiT knows")
    model.add_argument("--model", type=str.lower, choices=PUBLISHED, help=f"without a file (default: {PUBLISHED[0]})")
    model.add_argument("--size", type=size, default="1024", help="in pixels, such as 1280x720 (default: 1024)")
    model.add_argument("--frames", type=integer(1, MOST_FRAMES), default=1, help="of a clip (default: %(default)s)")
    model.add_argument("--references", type=integer(0, MAX_REFERENCES), default=0)
    model.add_argument("--reference-size", type=size, help="default: the picture's")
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


def _selection(args: argparse.Namespace, own: Precision | None) -> Selection:
    choices, gpu = parse_choices(args.precision, args.attention), f"a GPU of compute capability {args.gpu / 10}"
    selection = planned_selection(choices, own, tuning_for(args.gpu), gpu)
    if choices.precision == "fastest":
        logger.warning("%s Choose another with --gpu.", selection.reason)
    for notice in selection.notices:
        logger.warning(notice)
    return selection


def _tokens(args: argparse.Namespace, name: str, geometry: Geometry) -> tuple[int, int]:
    """Of the picture or clip, and of the prompt with its references."""
    if args.frames > 1 and not geometry.frames:
        raise ValueError(f"{name} makes pictures, not clips. Leave out --frames")
    if min(args.size) < geometry.pixels:
        raise ValueError(f"each side of --size must be at least {geometry.pixels} pixels for {name}")
    width, height = args.reference_size or args.size
    reference = geometry._replace(frames=None).tokens(width, height)
    return geometry.tokens(args.size[0], args.size[1], args.frames), args.text_tokens + args.references * reference


def _job(tokens: int, **sizes: int) -> dict[str, Any]:
    regions = [{"name": name, "nbytes": n, "estimate": name == "activations"} for name, n in sizes.items()]
    return {"nbytes": sum(sizes.values()), "regions": regions, "tokens": tokens}


def _on_our_engine(args: argparse.Namespace, config: Config, selection: Selection) -> dict[str, Any]:
    (precision, attention, *_), dtype = selection, torch.bfloat16
    tokens, prefix = _tokens(args, QWEN_IMAGE_21.name, QWEN_IMAGE_21.geometry)
    return _job(
        tokens,
        weights=sum(memory.part_sizes(config, precision, dtype, tuning_for(args.gpu))),
        cache=sum(memory.key_segment_sizes(config, prefix, attention, dtype)),
        activations=memory.activation_bytes(config, max(tokens, prefix), precision, True, attention, dtype),
    )


def _in_comfyuis_module(args: argparse.Namespace, sizes: Sizes, selection: Selection) -> dict[str, Any]:
    tokens, prompt = _tokens(args, sizes.family.name, sizes.geometry)
    activations = activation_bytes(sizes, tokens + prompt, selection.precision, selection.attention)
    return _job(tokens, weights=sizes.weight_bytes, activations=activations)


def _published_model(args: argparse.Namespace) -> dict[str, Any]:
    selection = _selection(args, None)
    if args.model == "ltx-2.5":
        return _in_comfyuis_module(args, ltx_25_sizes(selection.precision), selection)
    return _on_our_engine(args, Config(), selection)


def _model(args: argparse.Namespace) -> dict[str, Any]:
    if not args.file:
        return _published_model(args)
    if args.model:
        raise ValueError("give either a file or --model, not both")
    with open_model_file(find_files(args.file)) as checkpoint:
        if (family := known_family(checkpoint)) is QWEN_IMAGE_21:
            config = read_config(checkpoint)
            return _on_our_engine(args, config, _selection(args, files_precision(checkpoint, config)))
        own = layer_plan.files_precision(checkpoint, layer_plan.readable_linears(checkpoint, family))
        selection = _selection(args, own)
        sizes = file_sizes(checkpoint, family, selection.precision, args.precision != "auto", family.dtype)
        return _in_comfyuis_module(args, sizes, selection)


def run(args: argparse.Namespace) -> None:
    plan = args.plan(args)
    if args.json:
        print(json.dumps(plan, indent=1))
        return
    for row in [*plan["regions"], {"name": "total", "nbytes": plan["nbytes"]}]:
        layout = f"  {row['dtype']} {list(row['shape'])} at {row['offset']:,}" if "shape" in row else ""
        remark = "  (an estimate)" if row.get("estimate") else ""
        print(f"{row['name']:<12}{row['nbytes']:>16,} bytes{row['nbytes'] / 2**30:>8.2f} GiB{layout}{remark}")
    if "tokens" in plan:
        print(f"The result is {plan['tokens']:,} tokens.")
    if plan.get("groups", 1) > 1:
        print(f"The heads go through it in {plan['groups']:,} groups of {plan['heads_per_group']:,}.")
