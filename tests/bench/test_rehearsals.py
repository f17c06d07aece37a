"""The parts that need a large GPU, at a tiny size. No time is checked."""

from dataclasses import replace

import pytest
import torch

from quickdit.bench import __main__ as bench
from quickdit.bench import in_pipeline, on_ray, random_pipeline, soak
from quickdit.engine.doctor.tables import markdown
from quickdit.engine.hub import catalog
from quickdit.engine.qwen_image21.benchmark.workloads import Workload
from quickdit.engine.qwen_image21.config import Config
from quickdit.tests.support import tiny_pipeline
from quickdit.tests.support.comfyui import ComfyUI
from quickdit.tests.support.devices import DEVICE
from quickdit.tests.support.oracle import CONTEXT_DIM

TINY = replace(Config(), blocks=2, width=256, hidden=768, context_dim=CONTEXT_DIM)
HEADER_BYTES = 100_000  # at most, of a safetensors file with some hundreds of tensors


def test_the_random_text_encoder_and_vae_are_as_large_as_the_published_files():
    published = {known.path: known.size for known in catalog.known_files()}
    files = "text_encoders/qwen3vl_8b_bf16.safetensors", "vae/qwen_image_2.1_vae_bf16.safetensors"
    for model, file in zip(random_pipeline.random_text_encoder_and_vae(torch.device("meta")), files, strict=True):
        assert 0 < published[file] - sum(weight.nbytes for weight in model.state_dict().values()) < HEADER_BYTES


@pytest.mark.slow
def test_the_pipeline_and_ray(elsewhere, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(elsewhere["cwd"]))
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for sizes in ("TEXT", "VISION", "VAE"):
        monkeypatch.setattr(random_pipeline, sizes, getattr(tiny_pipeline, sizes))
    small = {"Config": lambda: TINY, "WORKLOADS": [Workload("tiny", 4, 0, 6)], "PICTURE_SIDE": 64, "PICTURE_STEPS": 2}
    for name, value in small.items():
        monkeypatch.setattr(bench, name, value)
    monkeypatch.setattr(in_pipeline, "STEPS", 4)
    monkeypatch.setattr(on_ray, "PICTURES", 4)
    with torch.inference_mode():
        _, steps, pictures, batches = (
            rows for _, rows in bench.measurements(["pipeline", "ray"], DEVICE, tmp_path, None)
        )
    print(*map(markdown, (steps, pictures, batches)), sep="\n\n")
    assert len(steps) == 3
    facts = [[row[name] for name in ("precision", "tiled_vae", "finite", "fault")] for row in pictures[1:]]
    assert facts == [["int8", False, True, ""]] * 3
    assert [(row["exit_status"], row["pictures"]) for row in batches] == [(0, 4)] * 2
    assert batches[1]["with_the_bytes_of_the_first_batch"] == 4
    assert [path.name for path in tmp_path.iterdir()] == ["int8_convrot.safetensors"]


@pytest.mark.slow
def test_the_soak(comfyui_path, checkpoint, monkeypatch, tmp_path):
    edit = {"side": 128, "references": [[8, 8]] * 2, "slots": [4, 10]}
    large = [edit, *(kind | {"side": 64, "references": []} for kind in soak.LARGE[1:])]
    for name, value in {"JOBS": 30, "ROUND": 15, "OTHER_MODEL_GIB": 0.04, "EDIT": edit, "LARGE": large}.items():
        monkeypatch.setattr(soak, name, value)
    with ComfyUI(tmp_path) as comfyui:
        (comfyui.models / checkpoint.name).symlink_to(checkpoint)
        tables = dict(soak._run_all(comfyui, TINY, checkpoint.name, 0))
    print(*map(markdown, tables.values()), sep="\n\n")
    expected = {"finished": 26, "with_the_first_bits_of_their_kind": 26, "interrupted": 4, "large": 10}
    expected |= {"evictions": 1, "forced_error": True, "next_job_is_right": True}  # job 28 is interrupted
    assert tables["30 jobs"][0].items() >= expected.items()
    assert [row["moment"] for row in tables["memory over those jobs"]][1:3] == ["after job 15", "after job 30"]
