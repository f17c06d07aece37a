"""Graphs in ComfyUI's API format."""

import itertools

_runs = itertools.count()


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def _sampling(side, steps, seed, cfg, batch):
    return {
        "latent": node("EmptyLatentImage", width=side, height=side, batch_size=batch),
        "sampler": node(
            "KSampler",
            model=["model", 0],
            positive=["positive", 0],
            negative=["negative", 0],
            latent_image=["latent", 0],
            seed=seed,
            steps=steps,
            cfg=cfg,
            sampler_name="euler",
            scheduler="simple",
            denoise=1.0,
        ),
    }


def demo(prompt, precision="auto", side=64, steps=12, seed=0, cfg=1.0):
    return {
        "model": node("QuickDiTDemo", precision=precision, attention="auto"),
        "positive": node("CLIPTextEncode", clip=["model", 1], text=prompt),
        "negative": node("CLIPTextEncode", clip=["model", 1], text=""),
        **_sampling(side, steps, seed, cfg, batch=1),
        "decode": node("VAEDecode", samples=["sampler", 0], vae=["model", 2]),
        "save": node("SaveImage", images=["decode", 0], filename_prefix="demo"),
    }


def sample_file(name, width, text=9, side=96, steps=4, seed=0, cfg=1.0, batch=1, references=(), slots=(), **loader):
    """Every graph from here samples anew, since ComfyUI would otherwise answer a repeat from its cache."""
    prompt = {"width": width, "references": str(list(references)), "slots": str(list(slots)), "run": next(_runs)}
    loader = {"unet_name": name, "precision": "auto", "attention": "auto", "sha256": ""} | loader
    return {
        "model": node("QuickDiTLoader", **loader),
        "positive": node("StandInTextEncode", seed=1, tokens=text, **prompt),
        "negative": node("StandInTextEncode", seed=2, tokens=text, **prompt),
        **_sampling(side, steps, seed, cfg, batch),
        "save": node("SaveLatent", samples=["sampler", 0], filename_prefix="latent"),
    }


def through(graph, class_type, **inputs):
    """The graph with a MODEL -> MODEL node before its sampler."""
    name, sampler = f"between {len(graph)}", graph["sampler"]["inputs"]
    between = node(class_type, model=sampler["model"], **inputs)
    return graph | {name: between, "sampler": node("KSampler", **sampler | {"model": [name, 0]})}
