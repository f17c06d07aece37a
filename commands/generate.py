"""Draw one picture or a batch: with Qwen-Image-2.1 under --model, and otherwise with the built-in demo model."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from ..demo import prompts
from ..engine.files.model_files import typed_path
from ..engine.hub.atomic_write import sole_writer
from ..engine.log import some
from ..pipeline import batch, pictures
from ..pipeline.demo_renderer import check_demo_job
from ..pipeline.extras import require_extra
from ..pipeline.jobs import MAX_SEED, Job, check_real_job
from ..pipeline.prompt_file import read_jobs
from ..pipeline.ray_session import LOCAL, ray_session
from ..pipeline.recipe import Recipe
from ..pipeline.worker import Task, Worker
from .arguments import add_precision_and_attention, integer, size
from .model_options import add_model_options, recipe_of

OUTPUT, MOST_WORKERS = Path("out.png"), 1000
# An option that means nothing without another.
NEEDS = {"transformer": "model", "lora": "model", "ray": "prompts", "workers": "ray"}


def describe(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The demo model knows {prompts.VOCABULARY}."
    parser.add_argument("prompt", nargs="?", help='such as "a red circle on a white background", or "make it blue"')
    parser.add_argument(
        "-o", "--output", type=typed_path, default=OUTPUT, help="default: %(default)s, or for a batch the folder out"
    )
    parser.add_argument("--reference", type=typed_path, action="append", help="a picture to edit; may be repeated")
    parser.add_argument("--size", type=size, help="such as 1280x704 (default: 1024, or the last reference's shape)")
    parser.add_argument("--seed", type=integer(0, MAX_SEED), default=0, help="default: %(default)s")
    parser.add_argument("--steps", type=integer(1, 1000), default=25, help="default: %(default)s")
    add_precision_and_attention(parser)
    add_model_options(parser.add_argument_group("the real model"))
    many = parser.add_argument_group("a batch")
    many.add_argument("--prompts", type=typed_path, metavar="FILE", help="a prompt a line, or JSON Lines")
    many.add_argument("--ray", type=_address, metavar="local|ADDRESS", help="use all GPUs of this machine or a cluster")
    many.add_argument("--workers", type=integer(1, MOST_WORKERS), help="on Ray (default: one for each GPU)")


def _address(text: str) -> str:
    address = text.strip().strip("\"'")
    return address.lower() if address.lower() in (LOCAL, "auto") else address


def _check_options(args: argparse.Namespace) -> None:
    if (args.prompt is None) == (args.prompts is None):
        raise ValueError("give either a prompt or --prompts FILE")
    for option, needed in NEEDS.items():
        if getattr(args, option) is not None and getattr(args, needed) is None:
            raise ValueError(f"--{option} works only with --{needed}")
    if args.ray is not None:
        require_extra("ray")


def _draw_one(job: Job, recipe: Recipe) -> None:
    task, worker = Task.of(job, recipe), Worker(recipe)
    print(worker.renderer, file=sys.stderr)
    with tqdm(total=recipe.steps, unit="step") as bar, logging_redirect_tqdm():
        picture = worker.draw(task, bar.update)
    pictures.write_whole(picture, job.output)


def _draw_many(jobs: Sequence[Job], recipe: Recipe, address: str | None, workers: int | None) -> None:
    if not (left := batch.unfinished(jobs, recipe)):
        print(f"All {len(jobs):,} pictures are there already.", file=sys.stderr)
        return
    with ExitStack() as stack:
        attempts: batch.Attempts
        if address is None:
            print((worker := Worker(recipe)).renderer, file=sys.stderr)
            attempts = partial(map, worker.attempt)
        else:
            stack.enter_context(ray_session(address))
            from ..pipeline.ray_pool import attempts_on_ray

            attempts = partial(attempts_on_ray, recipe, workers, len(left))
        with tqdm(total=len(jobs), initial=len(jobs) - len(left), unit="picture") as bar, logging_redirect_tqdm():
            failed = batch.draw_all(left, recipe, attempts, bar.update)
    if failed:
        names = some(sorted(path.name for path in failed))
        raise ValueError(f"{len(failed):,} of {len(jobs):,} pictures failed: {names}. Run it again to try only those")


def _batch_folder(output: Path) -> Path:
    folder = Path("out") if output is OUTPUT else output  # the default, and not the same name typed
    if not folder.is_dir() and (folder.exists() or pictures.format_of(folder)):
        raise ValueError(f"with --prompts, -o must name a folder, and {folder} is a file's name")
    return folder


def run(args: argparse.Namespace) -> None:
    _check_options(args)
    job = Job(args.prompt, args.seed, args.size, tuple(args.reference or ()), args.output)
    check = check_demo_job if args.model is None else check_real_job
    if args.prompts is None:
        pictures.check_output(job.output)
        check(job)
        _draw_one(job, recipe_of(args))
    else:
        check((job := job._replace(output=_batch_folder(job.output)))._replace(prompt=""))
        jobs, recipe = read_jobs(args.prompts, job, check), recipe_of(args)
        job.output.mkdir(parents=True, exist_ok=True)
        with sole_writer(job.output / "pictures"):
            _draw_many(jobs, recipe, args.ray, args.workers)
    print(job.output)
