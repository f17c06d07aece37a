"""Jobs on the oracle's small checkpoint, and what diffusers makes of them."""

from itertools import count, pairwise

import torch

from quickdit.demo.sampling import schedule
from quickdit.tests.support import workflows
from quickdit.tests.support.oracle import CONTEXT_DIM, diffusers_velocity
from quickdit.tests.support.workflows import node, through

_reports = count()
EDIT = {"references": [[2, 4], [4, 4]], "slots": [2, 5]}


def graph(name="small.safetensors", **options):
    return workflows.sample_file(name, CONTEXT_DIM, **options)


def patched(kind, **options):
    return through(graph(**options), "StandInPatch", kind=kind)


def hooked(kind, **options):
    return through(graph(**options), "StandInHook", kind=kind)


def sampled_by_diffusers(oracle, cfg=1.0, batch=1, references=(), slots=(), gain=1):
    """Four Euler steps from ComfyUI's noise for seed 0, on what StandInTextEncode gives."""

    def velocity(seed, latent, sigma):
        generator = torch.Generator().manual_seed(seed)
        context = torch.randn(1, 9, CONTEXT_DIM, generator=generator).expand(batch, -1, -1)
        pictures = [torch.randn(1, 64, *size, generator=generator) for size in references]
        return gain * diffusers_velocity(oracle, latent, torch.full((batch,), sigma), context, pictures, slots)

    latent = torch.randn(batch, 64, 6, 6, generator=torch.manual_seed(0))
    for sigma, following in pairwise(schedule(4)):
        latent = latent + (following - sigma) * torch.lerp(velocity(2, latent, sigma), velocity(1, latent, sigma), cfg)
    return latent


def described(job, by="StandInDescribe"):
    """The job's MODEL without its sampler."""
    kept = {name: made for name, made in job.items() if name not in ("sampler", "save")}
    return kept | {"report": node(by, model=job["sampler"]["inputs"]["model"], run=next(_reports))}


def loading(name, **options):
    return described(graph(name, **options))


def on_machine(**changes):
    usual = {"has_latent_format": True, "launch_problem": "", "stock_opens": True}
    return {"machine": node("StandInMachine", **usual | changes)}


def unload(comfyui, job):
    """ComfyUI frees between jobs. The one that waits for that has `job`'s MODEL, so that its cache keeps it."""
    comfyui.request("/free", {"unload_models": True})
    comfyui.run(described(job))
