"""Through /prompt, with ComfyUI's own loaders."""

import json
import shutil
import time
from itertools import count
from typing import NamedTuple

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from quickdit.engine.hub import catalog
from quickdit.tests.support.fake_hub import REPO, REVISION, folder_pin, sha256
from quickdit.tests.support.small_jobs import graph
from quickdit.tests.support.workflows import node, through

_numbers = count()
OTHER = "0123456789abcdef" * 4


class Job(NamedTuple):
    error: dict | None
    cached: set
    outputs: dict

    @property
    def text(self):
        assert self.error is None, self.error
        return "\n\n".join(self.outputs["pins"]["text"])

    @property
    def to_pin(self):
        assert self.error is None, self.error
        return self.outputs["pins"]["pins"][0]

    @property
    def refusal(self):
        """Before any other node."""
        assert (self.error["node_type"], self.error["executed"]) == ("QuickDiTPins", [])
        return self.error["exception_message"]


@pytest.fixture
def run(comfyui):
    def run(nodes, pins="", **request):
        prompt = nodes if pins is None else nodes | {"pins": node("QuickDiTPins", pins=pins)}
        job = comfyui.request("/prompt", {"prompt": prompt, **request})["prompt_id"]
        while not (history := comfyui.request(f"/history/{job}")):
            time.sleep(0.01)
        events = dict(history[job]["status"]["messages"])
        return Job(events.get("execution_error"), set(events["execution_cached"]["nodes"]), history[job]["outputs"])

    return run


@pytest.fixture
def models(comfyui):
    return comfyui.base / "models"


@pytest.fixture
def put(models):
    def put(name, content=None):
        """-> its line."""
        (models / name).parent.mkdir(parents=True, exist_ok=True)
        (models / name).write_bytes(content := content or name.encode())
        return f"{sha256(content)}  {name}\n"

    return put


def lines(models, *names):
    return "".join(f"{sha256((models / name).read_bytes())}  {name}\n" for name in sorted(names))


def naming(*values):
    """Nodes that load nothing."""
    return {f"names {n}": node("PrimitiveString", value=value) for n, value in enumerate(values)}


def loader(name):
    return {"model": graph(name)["model"]}


class Whole:
    """A job that loads a model, a LoRA, a VAE and a text encoder. Its ids are those of nodes in subgraphs."""

    def __init__(self, models):
        self.models, name = models, f"pinned{next(_numbers)}.safetensors"  # one name in three folders
        self.names = {folder: f"{folder}/{name}" for folder in ("loras", "vae", "text_encoders")}
        for folder in self.names:
            self.write(folder, 0.1)
        self.nodes = through(graph(precision="exact", steps=1), "LoraLoaderModelOnly", lora_name=name, strength_model=1)
        self.nodes |= {
            "7:1": node("VAELoader", vae_name=name),
            "7:2:1": node("CLIPLoader", clip_name=name, type="stable_diffusion"),
            "uses vae": node("PreviewAny", source=["7:1", 0]),
            "uses clip": node("PreviewAny", source=["7:2:1", 0]),
        }

    def write(self, folder, value):
        key, shape = {
            "loras": ("diffusion_model.transformer_blocks.0.attn.norm_q.diff", [128]),
            "vae": ("pixel_space_vae", [1]),
            "text_encoders": ("text_model.final_layer_norm.weight", [768]),
        }[folder]
        (self.models / folder).mkdir(exist_ok=True)
        save_file({key: torch.full(shape, value)}, self.models / "new")
        (self.models / "new").replace(self.models / self.names[folder])

    @property
    def pins(self):
        return lines(self.models, "diffusion_models/small.safetensors", *self.names.values())


@pytest.fixture
def whole(models):
    return Whole(models)


def test_empty_it_lists_every_file_and_filled_it_makes_no_other_node_run_again(run, whole):
    assert run(whole.nodes, pins=None).error is None
    empty = run(whole.nodes)
    assert empty.to_pin == whole.pins and whole.pins.strip() in empty.text
    assert empty.cached == set(whole.nodes)
    on_windows = whole.pins.upper().replace("/", "\\").replace("\n", "\r\n")
    for pins in (whole.pins, whole.pins, on_windows):
        job = run(whole.nodes, pins)
        assert (job.cached, job.to_pin) == (set(whole.nodes), whole.pins)
        assert job.text.splitlines() == ["As pinned:", *(line[66:] for line in whole.pins.splitlines())]


@pytest.mark.parametrize("folder", ["loras", "vae", "text_encoders"])
def test_a_changed_file_is_refused_when_every_other_node_is_cached(run, whole, models, folder):
    pins, name = whole.pins, whole.names[folder]
    run(whole.nodes, pins)
    assert run(whole.nodes, pins).cached == set(whole.nodes)
    old = lines(models, name)
    whole.write(folder, 0.2)
    refusal, new = run(whole.nodes, pins).refusal, lines(models, name)
    assert refusal.startswith(f"{name} is not the pinned file.\nIts SHA-256 is {new[:64]}.\nThe pin is {old[:64]}.")
    assert refusal.count("is not the pinned file") == 1
    assert "press Unpin" in refusal and refusal.strip().endswith(new.strip())
    assert run(whole.nodes, pins.replace(old, new)).error is None


def test_a_pinned_job_does_not_use_the_file_that_comfyui_cached_under_that_name(comfyui, whole):
    pinned = whole.nodes | {"pins": node("QuickDiTPins", pins=whole.pins)}
    right = comfyui.run(pinned).latent()
    whole.write("loras", 2.0)
    comfyui.request("/free", {"free_memory": True})
    comfyui.run(naming("") | {"wait": node("PreviewAny", source="for the cache to be freed")})
    wrong = comfyui.run(whole.nodes).latent()
    whole.write("loras", 0.1)
    assert torch.equal(comfyui.run(whole.nodes).latent(), wrong)  # ComfyUI alone does not notice
    assert torch.equal(comfyui.run(pinned).latent(), right) and not torch.equal(right, wrong)


def test_nor_the_file_that_a_name_meant_before_another_folder_got_one(run, whole, models):
    place = models / whole.names["text_encoders"]
    (former := models / "clip" / place.name).parent.mkdir(exist_ok=True)
    place.rename(former)
    assert run(whole.nodes, pins=None).error is None
    whole.write("text_encoders", 0.2)
    job = run(whole.nodes, whole.pins)
    assert job.error is None and "7:2:1" not in job.cached


def test_a_workflow_that_comfyui_would_refuse_is_refused_with_the_node_too(comfyui):
    broken = graph("missing.safetensors")
    without, with_pins = (
        comfyui.run(nodes).error for nodes in (broken, broken | {"pins": node("QuickDiTPins", pins="")})
    )
    assert with_pins == without and "missing.safetensors" in without


def test_it_runs_before_other_outputs_that_need_no_link(run, put):
    put("loras/first.pt")
    for _ in range(3):
        outputs = {f"output {n}": node("PreviewAny", source=n) for n in (next(_numbers) for _ in range(30))}
        assert "loras/first.pt is not" in run(outputs | naming("first.pt"), f"{OTHER}  loras/first.pt").refusal


def test_a_run_of_only_some_outputs_is_checked(run, whole):
    pins = whole.pins
    assert set(run(whole.nodes, pins, partial_execution_targets=["uses vae"]).outputs) == {"pins", "uses vae"}
    whole.write("vae", 0.2)
    assert whole.names["vae"] in run(whole.nodes, pins, partial_execution_targets=["uses vae"]).refusal


def test_the_workflow_of_a_saved_picture_is_json_and_is_checked_each_time(comfyui, run, put):
    nodes = naming("saved.pt") | {
        "picture": node("EmptyImage", width=8, height=8, batch_size=1, color=0),
        "save": node("SaveImage", images=["picture", 0], filename_prefix="pinned"),
    }
    file = run(nodes, put("loras/saved.pt")).outputs["save"]["images"][0]["filename"]
    saved = json.loads(Image.open(comfyui.base / "output" / file).text["prompt"], parse_constant=pytest.fail)
    assert "pins" not in run(saved, pins=None).cached


def test_files_that_are_not_pinned_not_named_or_not_here(run, put):
    pinned, unpinned = put("model_patches/patch.safetensors"), put("upscale_models/big/4x.PTH")
    dropped, awaited = put("loras/dropped.safetensors"), f"{OTHER}  vae/later.safetensors\n"
    job = run(naming("patch.safetensors", " big\\4x.PTH", "later.safetensors", "lost.ckpt"), pinned + dropped + awaited)
    assert job.to_pin == pinned + unpinned + awaited
    assert job.outputs["pins"]["text"] == [
        f"Not pinned, so not checked. Press Pin to add them:\n{unpinned.strip()}",
        "Pinned, but not in the model folders yet. Download them, and run again:\nlater.safetensors",
        "Not in the model folders, so they cannot be pinned:\nlost.ckpt",
        "As pinned:\nmodel_patches/patch.safetensors",
        "Pinned, but the workflow no longer names them. Pin drops them:\nloras/dropped.safetensors",
    ]


def test_an_unpinned_file_is_a_warning_and_a_file_is_hashed_once(comfyui, put):
    pins = put("loras/once.pt")
    put("loras/twice.pt")
    nodes = naming("once.pt", "once.pt", "twice.pt") | {"pins": node("QuickDiTPins", pins=pins)}
    first, second = comfyui.run(nodes), comfyui.run(nodes)
    assert (first.progress[-1], second.progress) == (("pins", 27, 27), [])
    assert any("WARNING" in line and "Not pinned" in line for line in second.log.splitlines())


def test_a_bad_line_stops_the_job(run, whole):
    assert run(whole.nodes, "as before").refusal.startswith("Line 1 of pins")


def test_a_refusal_names_every_file_and_says_which_published_one_was_meant(run, put):
    published = catalog.downloads()["qwen_image_2.1_vae_bf16"].sha256
    put("vae/a.sft"), put("loras/b.sft")
    refusal = run(naming("a.sft", "b.sft"), f"{published}  vae/a.sft\n{OTHER}  loras/b.sft").refusal
    assert f"The pin is {published}, which is Comfy-Org/Qwen-Image-2.1/vae/" in refusal
    assert "loras/b.sft is not the pinned file" in refusal


def test_of_namesakes_it_pins_the_one_that_the_node_loads_or_else_all(run, put):
    vision, text = put("clip_vision/model.safetensors"), put("text_encoders/model.safetensors")
    assert run({"1": node("CLIPVisionLoader", clip_name="model.safetensors")}).to_pin == vision
    assert run({"1": node("CLIPLoader", clip_name="model.safetensors", type="wan")}).to_pin == text
    assert run(naming("model.safetensors")).to_pin == vision + text


def test_names_that_are_nested_in_a_prompt_or_without_a_suffix(run, put):
    names = ["embeddings/bad/hands.pt", "embeddings/style.v2.safetensors", "loras/nested.pt", "loras/tag ged.pt"]
    names += ["text_encoders/t5.gguf", "vae_approx/taef1_decoder.pth", "vae_approx/taef1_encoder.pth"]
    pins = "".join(map(put, names))
    put("embeddings/other_hands.pt")
    prompt = "a cat, (embedding:hands:1.2), <lora:tag ged:0.5> embedding:style.v2.safetensors"
    job = run(naming(prompt, {"loras": [{"on": True, "lora": "nested.pt"}]}, "t5.gguf", "taef1"))
    assert job.to_pin == pins and len(job.outputs["pins"]["text"]) == 1


def test_a_name_that_is_made_while_the_job_runs_gets_a_warning(run):
    nodes = {
        "made": node("StringConcatenate", string_a="x.safe", string_b="tensors", delimiter=""),
        "vae": node("VAELoader", vae_name=["made", 0]),
        "method": node("KSamplerSelect", sampler_name=["made", 0]),
    }
    assert run(nodes).outputs["pins"]["text"][0].endswith("so it is not checked:\nvae_name of VAELoader (node vae)")


def test_it_reads_nothing_outside_the_model_folders(comfyui, put):
    secret = "diffusion_models secret.safetensors"  # the tests' ComfyUI logs who opens such a name
    places = [secret, *(f"../{folder}/{secret}" for folder in ("custom_nodes", "datasets", "input"))]
    pins = "".join(put(place, b"secret") for place in places)
    names = [secret, f"../{secret}", f"..\\..\\input\\{secret}", f"custom_nodes/{secret}"]
    names += [str(comfyui.base / "input" / secret), f"<lora:../{secret}>", "x\0.pt"]
    for text in ("", pins):
        nodes = naming(*names) | loader(f"../{secret}") | {"pins": node("QuickDiTPins", pins=text)}
        result = comfyui.run(nodes)
        assert result.error is None and "a model file is opened" not in result.log and not result.progress
    assert sha256(b"secret") not in comfyui.run(nodes | {"pins": node("QuickDiTPins", pins="")}).log


def test_our_loader_pins_every_file_of_a_sharded_model_however_it_is_named(run, models, sharded):
    folder = shutil.copytree(sharded, models / "diffusion_models" / "pinned" / "transformer")
    pins = lines(models, *(path.relative_to(models).as_posix() for path in folder.iterdir()))
    first, *_, last = sorted(folder.glob("*.safetensors"))
    for nodes in (loader("pinned"), loader(f"pinned\\transformer\\{first.name}")):
        assert run(nodes).to_pin == pins
    assert run(naming("pinned") | loader(["names 0", 0])).to_pin == pins
    last.write_bytes(b"other")
    assert run(loader("pinned"), pins).refusal.startswith(f"diffusion_models/pinned/transformer/{last.name} is not")
    shutil.rmtree(folder)
    assert run(loader("pinned"), pins).to_pin == pins


def from_hub(model, **fields):
    inputs = {"repo": "", "file": "", "revision": "", "sha256": "", "precision": "exact", "attention": "auto"}
    return {"model": node("QuickDiTHubLoader", model=model, **inputs | fields)}


def test_a_catalog_entry_is_pinned_before_its_download(run):
    line = "89f4158d066cc33906a199fca85634f766892dd78f49b6698dabf187ac86c4bc  "
    line += "diffusion_models/qwen_image_2.1_bf16.safetensors\n"
    for pins in ("", line):
        job = run(from_hub("qwen_image_2.1_bf16"), pins)
        assert job.to_pin == line and "Yet to be downloaded" in job.text and "no longer" not in job.text
    assert f"The pin is {OTHER}" in run(from_hub("qwen_image_2.1_bf16"), OTHER + line[64:]).refusal


def test_a_sharded_download_keeps_its_lines_and_is_checked_once_it_is_here(run, comfyui_hub, models, sharded):
    comfyui_hub.reset()
    comfyui_hub.files = {f"pins/{path.name}": path.read_bytes() for path in sharded.iterdir()}
    pin, file = folder_pin(sharded), "pins/diffusion_pytorch_model.safetensors.index.json"
    place = f"diffusion_models/{REPO}/{pin[:12]}"
    pins = "".join(f"{sha256(content)}  {place}/{name}\n" for name, content in sorted(comfyui_hub.files.items()))
    nodes = from_hub("custom", repo=REPO, revision=REVISION, file=file, sha256=pin)
    first = run(nodes | {"uses": node("PreviewAny", source=["model", 0])}, pins)
    assert first.to_pin == pins and first.text.startswith("Yet to be downloaded")
    assert run(nodes, pins).text.startswith(f"As pinned:\n{place}/pins/config.json")
    (models / place / "pins" / "config.json").write_text("{}")
    assert "config.json is not the pinned file" in run(nodes, pins).refusal
