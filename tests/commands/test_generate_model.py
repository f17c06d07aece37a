"""`generate --model`, beside diffusers' own pipeline and transformer."""

import json
import shutil
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from quickdit import __version__
from quickdit.cli import main
from quickdit.engine.hub import catalog
from quickdit.engine.hub.source import from_fields
from quickdit.pipeline import diffusers_renderer, model_source
from quickdit.tests.support.batches import contents
from quickdit.tests.support.devices import DEVICE, needs_gpu
from quickdit.tests.support.fake_hub import REPO, sha256
from quickdit.tests.support.pipeline_hub import serving_pipeline
from quickdit.tests.support.tiny_pipeline import open_pipeline

on_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="compares in fp32, and a GPU runs bf16")
SMALL = ["--size", "96x64", "--steps", "2"]
VISIBLE = 8  # levels of 255


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def copy(tiny_pipeline):
    return Path(shutil.copytree(tiny_pipeline, "copy"))


def generate(model, *options):
    assert main(["generate", "a red fox", "--model", str(model), *map(str, options)]) == 0
    with Image.open("out.png") as picture:
        return np.int16(picture), json.loads(picture.info["quickdit"])


def by_diffusers(pipe, seed=0, **options):
    options = {"width": 96, "height": 64, "num_inference_steps": 2} | options
    return np.int16(pipe("a red fox", generator=torch.Generator().manual_seed(seed), **options).images[0])


def write_lora(path, oracle, layer):
    n, k = oracle.get_submodule(layer).weight.shape
    halves = {"A": torch.randn(4, k) / k**0.5, "B": torch.randn(n, 4)}
    save_file({f"transformer.{layer}.lora_{half}.weight": x for half, x in halves.items()}, path)


@on_cpu
def test_the_picture_is_diffusers_own_with_loras_too_and_records_how_it_was_made(tiny_pipeline, oracle, tmp_path):
    pipe, options = open_pipeline(tiny_pipeline), [*SMALL, "--precision", "exact", "--seed", "7"]
    plain = by_diffusers(pipe, 7)
    assert abs(generate(f' "{tiny_pipeline}" ', *options)[0] - plain).max() <= 1
    for name, layer in {"a": "proj_out", "b": "transformer_blocks.0.img_mlp.out"}.items():
        write_lora(f"{name}.safetensors", oracle, layer)
        pipe.load_lora_weights(f"{name}.safetensors", name)
    pipe.set_adapters(["a", "b"], [1.0, -0.5])
    pixels, record = generate(tiny_pipeline, *options, "--lora", "a.safetensors", "--lora", '"b.safetensors:-0,5"')
    assert abs(pixels - by_diffusers(pipe, 7)).max() <= 1 and abs(pixels - plain).max() > VISIBLE
    hashes = [sha256(Path(f"{name}.safetensors").read_bytes()) for name in "ab"]
    assert record["settings"].items() >= {"prompt": "a red fox", "seed": 7, "size": [96, 64], "steps": 2}.items()
    assert record["settings"]["loras"] == [
        {"sha256": hashes[0], "strength": 1},
        {"sha256": hashes[1], "strength": -0.5},
    ]
    assert record["version"] == __version__ and record["ran"]["device"] == "cpu"
    assert str(tmp_path.parent) not in json.dumps(record)


@on_cpu
@pytest.mark.slow
def test_an_edit_with_two_references_is_diffusers_own(tiny_pipeline):
    pictures = [Image.effect_noise(size, 80).convert("RGB") for size in ((60, 40), (30, 30))]
    for name, picture in zip("ab", pictures, strict=True):
        picture.save(f"{name}.png")
    options = [*SMALL, "--precision", "exact", "--reference", "a.png", "--reference", "b.png"]
    (pixels, record), pipe = generate(tiny_pipeline, *options), open_pipeline(tiny_pipeline)
    assert abs(pixels - by_diffusers(pipe, image=pictures)).max() <= 1
    assert abs(pixels - by_diffusers(pipe)).max() > VISIBLE
    assert record["settings"]["references_sha256"] == [sha256(Path(f"{name}.png").read_bytes()) for name in "ab"]


def test_the_record_has_the_precision_that_ran_and_the_hashes_of_the_files(copy, checkpoint):
    record = generate(copy, *SMALL, "--transformer", checkpoint)[1]
    assert (record["settings"]["precision"], record["ran"]["precision"]) == ("auto", "int8")
    assert record["settings"]["transformer_sha256"] == sha256(checkpoint.read_bytes())
    files = sorted(str(x.relative_to(copy)) for x in copy.rglob("*.*") if x.parent.name != "transformer")
    listing = "".join(f"{sha256((copy / name).read_bytes())}  {name}\n" for name in files)
    assert record["settings"]["pipeline_sha256"] == sha256(listing.encode())


def test_a_pipelines_own_schedule_counts_and_is_told(copy, caplog):
    index = json.loads((copy / "model_index.json").read_text())
    (copy / "model_index.json").write_text(json.dumps(index | {"sample_sigmas": [1, 0.7, 0.3]}))
    assert generate(copy, *SMALL)[1]["settings"]["steps"] == 3
    assert "its own schedule of 3 steps" in caplog.text


@on_cpu
def test_on_a_small_card_the_text_encoder_is_offloaded_and_the_vae_tiles(tiny_pipeline, monkeypatch, caplog):
    """The CPU stands in for a card with nothing free. It has no streams."""
    whole, record = generate(tiny_pipeline, *SMALL, "--precision", "exact")
    assert not record["ran"]["tiled_vae"] and not caplog.text
    offload = diffusers_renderer.apply_group_offloading
    monkeypatch.setattr(diffusers_renderer, "apply_group_offloading", lambda *a, **k: offload(*a, "cpu", "leaf_level"))
    monkeypatch.setattr(diffusers_renderer.DiffusersRenderer, "_free_bytes", lambda _: 0)
    monkeypatch.setattr(diffusers_renderer, "TILE", 64)
    monkeypatch.setattr(diffusers_renderer, "TILE_STRIDE", 32)
    (pipe := open_pipeline(tiny_pipeline)).vae.enable_tiling(64, 64, 32, 32)
    pixels, record = generate(tiny_pipeline, *SMALL, "--precision", "exact")
    assert record["ran"]["tiled_vae"] and abs(pixels - by_diffusers(pipe)).max() <= 1 < abs(pixels - whole).max()
    assert "copied from RAM for each prompt" in caplog.text and "decodes in tiles" in caplog.text


@needs_gpu
def test_offloading_changes_no_picture_of_a_batch(tiny_pipeline, monkeypatch, caplog):
    """An edit runs layers of the text encoder that the first prompt did not."""
    Image.effect_noise((64, 64), 80).save("a.png")
    lines = [{"prompt": "a red fox", "seed": n, "references": ["a.png"] * (n % 2)} for n in range(4)]
    Path("prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command = ["generate", "--prompts", "prompts.jsonl", "--model", str(tiny_pipeline), *SMALL, "-o"]
    assert main([*command, "resident"]) == 0
    for name in ("WORKING_BYTES", "ENCODING_BYTES"):
        monkeypatch.setattr(diffusers_renderer, name, 1 << 50)
    assert main([*command, "offloaded"]) == 0
    assert "copied from RAM for each prompt" in caplog.text
    assert contents(Path("offloaded")) == contents(Path("resident"))


@pytest.fixture
def hub(tiny_pipeline, checkpoint, monkeypatch, tmp_path):
    files = {"diffusion_models/small.safetensors": checkpoint.read_bytes()}
    with serving_pipeline(tiny_pipeline, files, "small", tmp_path, monkeypatch) as hub:
        hub.files["text_encoder/pytorch_model.bin"] = b"a pickle"
        yield hub


def test_a_name_is_downloaded_once_after_its_licence_is_told(hub, tiny_pipeline, checkpoint, capsys):
    expected = generate(tiny_pipeline, *SMALL, "--transformer", checkpoint)
    assert "Downloading" not in capsys.readouterr().err and not hub.requests
    pixels, record = generate("model", *SMALL)
    assert (pixels == expected[0]).all() and record == expected[1]
    assert capsys.readouterr().err.count(f"under the Test License of https://huggingface.co/{REPO}") == 2
    assert not [name for _, name, *_ in hub.requests if name.startswith("transformer/") or name.endswith(".bin")]
    hub.requests.clear()
    assert generate(f" https://huggingface.co/{REPO.upper()}/", *SMALL)[1] == record
    assert "Licen" not in capsys.readouterr().err and not hub.requests


def test_a_folder_without_a_transformer_gets_the_pinned_one(hub, copy, checkpoint, caplog):
    (copy / "transformer" / "diffusion_pytorch_model.safetensors").unlink()
    assert generate(copy, *SMALL)[1]["settings"]["transformer_sha256"] == sha256(checkpoint.read_bytes())
    assert "copy has no transformer" in caplog.text


PUBLISHED = catalog.pipelines()[model_source.DEFAULT]


@pytest.mark.parametrize(
    "link",
    [
        "hf.co/{repo}",
        "'https://www.huggingface.co/{repo}/tree/main'",
        "https://huggingface.co/{repo}?library=diffusers",
        r"huggingface.co\{repo}\tree\{revision}",
        "hf.co/{repo}/commit/{revision:.7}",
    ],
)
def test_a_link_is_read_as_download_reads_it(link):
    assert model_source._published(link.format(**PUBLISHED._asdict())) == PUBLISHED


@pytest.mark.parametrize(
    "rest",
    ["tree/" + "0" * 40, "commit/abc1234", "tree/dev", "tree/refs%2Fpr%2F3", "blob/main/transformer/a.safetensors"],
)
def test_a_link_to_another_commit_or_to_a_part_is_refused(rest):
    with pytest.raises(ValueError, match=f"pinned to the commit {PUBLISHED.revision[:8]}"):
        model_source._published(f"hf.co/{PUBLISHED.repo}/{rest}")


@pytest.mark.parametrize(
    "text", ["C://models/qwen", "https://me:[hf_secret]@hf.co/a/b", "https://me\uff1ahf_secret@hf.co"]
)
def test_what_is_no_link_to_the_hub_is_not_repeated(text, capsys):
    assert main(["generate", "a fox", "--model", text]) == 1
    assert "--model must be" in (told := capsys.readouterr().err) and "secret" not in told
    with pytest.raises(ValueError, match=r"^a link must be to huggingface"):
        from_fields(text, "a.safetensors", "0" * 40, "0" * 64)


def test_a_download_that_fails_says_so(hub, capsys):
    hub.refusal = 403, "GatedRepo"
    assert main(["generate", "a fox", "--model", "model"]) == 1
    assert f"cannot download {REPO}" in capsys.readouterr().err.splitlines()[-1]


def test_a_token_that_cannot_be_sent_is_not_shown(hub, monkeypatch, capsys, caplog):
    monkeypatch.setenv("HF_TOKEN", "hf_secret\vpasted")
    assert main(["generate", "a fox", "--model", "model"]) == 1
    assert "HF_TOKEN" in (told := capsys.readouterr().err + caplog.text) and "hf_secret" not in told


@pytest.mark.parametrize(
    "options, message",
    [
        (["--model", "missing"], "--model must be model, or a folder"),
        (["--model", "other"], "holds a FluxPipeline"),
        (["--model", "partial"], "lacks the folders processor, scheduler, text_encoder, vae"),
        (["--size", "1000"], "such as 992x992"),
        (["--transformer", "missing.safetensors"], "does not exist"),
        (["--transformer", "text.safetensors"], "text.safetensors"),
        (["--lora", "missing.safetensors"], "missing.safetensors"),
        (["--lora", "text.safetensors:0.5"], "text.safetensors"),
        (["--lora", "pickle.bin"], "must end in .safetensors"),
    ],
)
def test_a_mistake_gets_one_line_before_any_download(hub, options, message, capsys):
    Path("text.safetensors").write_text("This is no model.")
    for name, kind in {"other": "FluxPipeline", "partial": "QwenImage21Pipeline"}.items():
        Path(name).mkdir()
        Path(name, "model_index.json").write_text(json.dumps({"_class_name": kind}))
    assert main(["generate", "a fox", "--model", "model", *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not hub.requests


@pytest.mark.parametrize(
    "needed, options",
    [('"diffusers>=0.43" "transformers>=5.27"', ["--model", "model"]), ('"ray>=2.61"', ["--ray", "local"])],
)
@pytest.mark.parametrize("version", [lambda _: "0.9.0.dev0", lambda _: metadata.distribution("absent").version])
def test_a_missing_or_old_extra_is_named_before_any_download(hub, needed, options, version, monkeypatch, capsys):
    Path("prompts.txt").write_text("a cross")
    monkeypatch.setattr(metadata, "version", version)
    assert main(["generate", "--prompts", "prompts.txt", *options]) == 1
    assert f"-m pip install {needed}" in capsys.readouterr().err and not hub.requests


def test_a_prompt_that_is_not_text_is_refused_before_any_download(hub, capsys):
    assert main(["generate", b"caf\xe9".decode(errors="surrogateescape"), "--model", "model"]) == 1
    assert "character 4 of the prompt" in capsys.readouterr().err and not hub.requests
