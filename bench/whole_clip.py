"""All of an LTX-2.5 with random weights, through a real ComfyUI that has the VRAM of a 24 GB card."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ..engine.doctor.tables import Row
from ..engine.hub.hashes import sha256_of
from ..tests.support import workflows
from ..tests.support.comfyui import ComfyUI
from ..tests.support.family_jobs import quantized
from ..tests.support.measures import GIB
from .backends import import_comfyui
from .full_size import LTX, random_tensor
from .measure import peak_ram_gib, private_ram_gib, sampled_peak, used_vram_gib

FREE_GIB, BLOCKS, PRECISION = 22, 48, "int4"
DEVICE = torch.device("cuda", 0)
CLIP_3K = [(1, 128, 31, 60, 96), (1, 8, 251, 16)]  # 3072 x 1920, 241 frames
JOBS = {"the first, which loads the model": LTX.latent, "the template's size": LTX.latent, "3K": CLIP_3K}


def _write_int8(path: Path, blocks: int) -> None:
    generator, tensors = torch.Generator(DEVICE).manual_seed(0), dict[str, torch.Tensor]()
    for key, x in LTX.build(torch.nn, torch.device("meta"), num_layers=blocks).state_dict().items():
        stored = {key: random_tensor(key, x.shape, generator).bfloat16()}
        if LTX.family.is_ours(layer := key.removesuffix(".weight")):
            stored = quantized(stored, [layer])
        tensors |= {name: part.cpu() for name, part in stored.items()}
    save_file(tensors, path, {"config": json.dumps({"transformer": LTX.config | {"num_layers": blocks}})})


def _one_step(model: dict[str, Any], latent: list[tuple[int, ...]]) -> dict[str, Any]:
    return workflows.sample_file("", LTX.text[1], text=LTX.text[0], steps=1) | {
        "model": model,
        "latent": workflows.node("StandInLatent", shapes=json.dumps(latent)),
        "flat": workflows.node("StandInFlatten", samples=["sampler", 0]),
        "save": workflows.node("SaveLatent", samples=["flat", 0], filename_prefix="clip"),
    }


def _jobs(path: Path, model: dict[str, Any]) -> Iterator[Row]:
    """VRAM is all that the process takes, as the driver counts it."""
    before = used_vram_gib()
    with tempfile.TemporaryDirectory() as base, ComfyUI(Path(base)) as comfyui:
        (comfyui.models / path.name).symlink_to(path)
        for name, latent in JOBS.items():
            with (
                sampled_peak(lambda: used_vram_gib() - before) as vram,
                sampled_peak(lambda: private_ram_gib(comfyui.pid)) as private,
            ):
                result = comfyui.run(_one_step(model, latent))
            outcome = result.error or ("finite" if result.latent().isfinite().all() else "not finite")
            yield {
                "job": name,
                "tokens": torch.Size(latent[0][2:]).numel(),
                "outcome": outcome.partition("\n")[0],
                "job_s": result.seconds or None,
                "peak_vram_gib": vram[0],
                "private_ram_gib": private[0],
                "peak_ram_gib": peak_ram_gib(comfyui.pid),
                "notices": " ".join(result.warnings),
            }


def main(scratch: Path, blocks: int = BLOCKS) -> None:
    import_comfyui()
    _write_int8(path := scratch / "ltx.safetensors", blocks)
    torch.cuda.empty_cache()
    _ballast = torch.empty(torch.cuda.mem_get_info()[0] - FREE_GIB * GIB, dtype=torch.uint8, device=DEVICE)
    ours = {"unet_name": path.name, "precision": PRECISION, "attention": "auto", "sha256": sha256_of(path)}
    loaders = {
        f"QuickDiT {PRECISION}": workflows.node("QuickDiTLoader", **ours),
        "ComfyUI INT8": workflows.node("UNETLoader", unet_name=path.name, weight_dtype="default"),
    }
    rows = [{"loader": name} | row for name, model in loaders.items() for row in _jobs(path, model)]
    path.unlink()
    print(json.dumps(rows))


if __name__ == "__main__":
    with torch.inference_mode():
        main(Path(sys.argv[1]))
