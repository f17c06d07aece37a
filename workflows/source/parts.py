"""The nodes that several workflows set up alike."""

from ...engine.hub.catalog import downloads
from .graph import Link, Node


def pinned_loader(name: str, precision: str = "auto") -> Node:
    model = downloads()[name]
    return Node("QuickDiTLoader", unet_name=model, precision=precision, attention="auto", sha256=model.sha256)


def euler_sampler(model: Link, positive: Link, negative: Link, latent: Link, steps: int) -> Node:
    sockets = {"model": model, "positive": positive, "negative": negative, "latent_image": latent}
    return Node(
        "KSampler", **sockets, seed=0, steps=steps, cfg=1.0, sampler_name="euler", scheduler="simple", denoise=1.0
    )


def guider(model: Link, conditioning: str) -> Node:
    return Node("CFGGuider", model=model, positive=Link(conditioning, 0), negative=Link(conditioning, 1), cfg=1.0)


def custom_sampler(noise: str, sigmas: str, latent: str) -> Node:
    """Of the nodes called `guider` and `method`."""
    shared = {"noise": Link(noise), "guider": Link("guider"), "sampler": Link("method")}
    return Node("SamplerCustomAdvanced", **shared, sigmas=Link(sigmas), latent_image=Link(latent))
