"""`generate --model` on a folder or a LoRA that is damaged, or that holds pickles or code."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from quickdit.cli import main

ENCODER, VAE = "text_encoder/model.safetensors", "vae/diffusion_pytorch_model.safetensors"
COMMAND = ["generate", "a red fox", "--model", ".", "--size", "64", "--steps", "1", "--precision", "exact"]


@pytest.fixture(autouse=True)
def in_a_copy(tiny_pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny_pipeline, tmp_path / "copy"))
    monkeypatch.setattr("builtins.input", lambda _: pytest.fail("it offered to run the folder's code"))
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("it opened a pickle"))


def remove(name):
    Path(name).unlink()


def cut(name):
    Path(name).write_bytes((content := Path(name).read_bytes())[: len(content) // 2])


def update(name, **entries):
    Path(name).write_text(json.dumps(json.loads(Path(name).read_text()) | entries))


def change_weight(name, key, value):
    """None removes it."""
    tensors = {other: x.clone() for other, x in load_file(name).items()}
    tensors.pop(key) if value is None else tensors[key].fill_(value)
    remove(name)
    save_file(tensors, name, {"format": "pt"})


def index_of_a_pickle(name):
    torch.save(tensors := load_file(name), Path(name).with_name("a.bin"))
    Path(f"{name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(tensors, "a.bin")}))
    remove(name)


def config_of_a_pickle():
    torch.save(load_file(ENCODER), "text_encoder/adapter_model.bin")
    update("text_encoder/config.json", transformers_weights="adapter_model.bin")


def refusal(capsys, *options):
    assert main([*COMMAND, *options]) == 1 and not Path("out.png").exists()
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    "damage, message",
    [
        (partial(remove, "processor/tokenizer.json"), "lacks processor/tokenizer.json"),
        (partial(remove, "vae/config.json"), "lacks vae/config.json"),
        (partial(remove, VAE), f"lacks {VAE}"),
        (partial(cut, ENCODER), f"{ENCODER} is cut short"),
        (partial(cut, "processor/tokenizer.json"), "copy/processor: "),
        (partial(cut, "processor/chat_template.jinja"), "end of template"),
        (partial(change_weight, ENCODER, "model.language_model.embed_tokens.weight", None), "lacks the weights"),
        (partial(change_weight, VAE, "post_quant_conv.weight", None), "lacks the weights post_quant_conv.weight"),
        (partial(change_weight, VAE, "decoder.conv_out.bias", torch.nan), "the VAE gave NaN"),
        (partial(index_of_a_pickle, ENCODER), "'a.bin', which is not a safetensors file"),
        (partial(index_of_a_pickle, VAE), "'a.bin', which is not a safetensors file"),
        (config_of_a_pickle, "names an adapter or other weights"),
        (partial(Path("text_encoder/adapter_config.json").write_text, "{}"), "names an adapter or other weights"),
        (partial(update, "model_index.json", vae=["mine", "Mine"]), "runs no code"),
        (partial(update, "model_index.json", scheduler=["diffusers", "AutoModel"]), "runs no code"),
        (partial(update, "model_index.json", sample_sigmas=3), "must be a list of numbers"),
    ],
)
def test_a_damaged_folder_draws_nothing_and_says_why(damage, message, capsys):
    damage()
    assert message in refusal(capsys)


def test_a_tokenizers_own_code_is_never_offered(capsys):
    update("processor/tokenizer_config.json", tokenizer_class="Mine", auto_map={"AutoTokenizer": ["mine.Mine"] * 2})
    assert "copy/processor: " in refusal(capsys)


def test_a_text_encoder_needs_no_head():
    assert main([*COMMAND, "-o", "whole.png"]) == 0
    change_weight(ENCODER, "lm_head.weight", None)
    assert main(COMMAND) == 0
    assert Image.open("out.png").tobytes() == Image.open("whole.png").tobytes()


@pytest.mark.parametrize(
    "keys, alpha, message",
    [
        (["lora_unet_proj_out.lora_down.weight"], "4", "it lacks 'proj_out.lora_up.weight'"),
        (["transformer.proj_out.lora_A.weight", "transformer.proj_out.lora_B.weight"], "NaN", "the alpha nan"),
        (["transformer.proj_out.lora_A.weight", "transformer.proj_out.lora_B.weight"], "null", "the alpha None"),
    ],
)
def test_a_damaged_lora_is_named(keys, alpha, message, oracle, capsys):
    n, k = oracle.proj_out.weight.shape
    header = {"lora_adapter_metadata": f'{{"transformer.lora_alpha": {alpha}}}'}
    save_file(dict(zip(keys, [torch.ones(4, k), torch.ones(n, 4)], strict=False)), "ink.safetensors", header)
    line = refusal(capsys, "--lora", "ink.safetensors")
    assert "ink.safetensors: " in line and message in line
