import itertools

import pytest
import torch

from quickdit.cli import main
from quickdit.engine import load
from quickdit.engine.formats import QUANTIZED
from quickdit.engine.qwen_image21.config import Config
from quickdit.engine.qwen_image21.loading import load_denoiser
from quickdit.tests.support.fake_hub import sha256
from quickdit.tests.support.gguf_files import decoded_by_the_package, write_gguf, write_random_qwen
from quickdit.tests.support.oracle import CONTEXT_DIM, fuse_mlp, velocity


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K", "Q8_0", "BF16", "F16"])
def test_exact_gives_what_the_packages_decoded_weights_give(weights, path, saved, kind):
    decoded = write_gguf(path, weights, kind)
    assert torch.equal(velocity(path, "exact"), velocity(saved(decoded), "exact"))


@pytest.mark.parametrize("precision", ["auto", *(pytest.param(x, marks=pytest.mark.slow) for x in QUANTIZED)])
def test_mixed_types_with_quantized_norms_beside_other_parts_run_in_every_precision(weights, path, saved, precision):
    kinds = itertools.cycle(["Q4_K", "Q8_0", "BF16", "Q6_K", "F16", "Q4_0", "Q5_K"])
    named = {f"model.diffusion_model.{key}": x for key, x in fuse_mlp(weights).items()}
    named["vae.decoder.conv_in.weight"] = torch.randn(8, 256)
    borrowed = {"general.architecture": "llama"}
    decoded = write_gguf(path, named, lambda _, x: next(kinds) if x.ndim == 2 else "Q8_0", borrowed)
    expected = velocity(saved(decoded), precision.replace("auto", "int8"))
    assert torch.equal(velocity(path, precision), expected)


def test_ggufs_nvfp4_is_decoded_and_never_taken_for_comfyuis(weights, path, saved):
    decoded = write_gguf(path, weights, "NVFP4")
    assert torch.equal(velocity(path), velocity(saved(decoded), "int8"))


def test_the_notice_under_auto_gives_the_memory_that_the_weights_then_take(path):
    write_random_qwen(path, Config(blocks=2, width=256, hidden=768, context_dim=CONTEXT_DIM))
    notices, sizes = {}, {}
    for precision in ("auto", "int4"):
        said = notices[precision] = []
        denoiser = load_denoiser(path, precision, device="cpu", dtype=torch.bfloat16, warn=said.append)
        sizes[precision] = f"{denoiser.weights.nbytes / 2**20:.1f} MiB"
    (notice,) = (text for text in notices["auto"] if "GGUF" in text)
    assert f"runs it as int8, whose weights take {sizes['auto']}" in notice
    assert f"choose the precision int4, which takes about {sizes['int4']}" in notice
    assert "GGUF" not in str(notices["int4"])


def test_the_benchmarks_file_has_weights_of_a_sane_spread(path):
    write_random_qwen(path, Config(blocks=1, width=256, hidden=768, context_dim=CONTEXT_DIM))
    weight = decoded_by_the_package(path)["transformer_blocks.0.img_mlp.out.weight"] * 768**0.5
    assert abs(weight.mean()) < 0.02 and abs(weight.std() - 1) < 0.1
    assert 0.1 < velocity(path).std() < 10


def test_verify_pins_and_convert_take_it(weights, path, saved, capsys):
    decoded = write_gguf(path, weights, lambda key, x: "Q4_K" if "blocks" in key and x.ndim == 2 else "BF16")
    pin, converted = sha256(path.read_bytes()), path.with_name("converted.safetensors")
    assert main(["verify", str(path), "--sha256", pin]) == 0
    assert main(["verify", str(path), "--sha256", "0" * 64]) == 1
    with pytest.raises(ValueError, match="not the pinned file"):
        load(path, sha256="0" * 64)
    assert main(["plan", "model", str(path)]) == 0
    assert main(["convert", str(path), str(converted), "--sha256", pin]) == 0
    assert torch.equal(velocity(converted), velocity(saved(decoded), "int8"))
    assert main(["verify", str(converted)]) == 0
    assert f"converted from {pin}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "keys, metadata, kind",
    [
        (["token_embd.weight", "blk.0.attn_q.weight"], {"tokenizer.ggml.tokens": ["a"] * 999}, "a language model"),
        (["enc.blk.0.attn_q.weight"], {"general.architecture": "t5encoder"}, "text encoder"),
        (["v.blk.0.attn_q.weight", "mm.0.weight"], {"general.architecture": "clip"}, "text encoder"),
        (["model.embed_tokens.weight"], {"general.architecture": "pig"}, "text encoder"),
        (["input_blocks.0.0.weight"], {"general.architecture": "sdxl"}, "does not know .it calls itself 'sdxl'"),
        (["decoder.conv_in.weight"], {"general.architecture": "pig"}, "a VAE"),
        (["blk.0.attn_q.weight.lora_a"], {"general.type": "adapter"}, "a LoRA"),
        (["diffusion_model.img_in.lora_A.weight"], {"general.architecture": "qwen_image"}, "a LoRA"),
    ],
)
def test_a_foreign_file_is_named(path, keys, metadata, kind):
    write_gguf(path, {key: torch.randn(4, 32) for key in keys}, metadata=metadata)
    with pytest.raises(ValueError, match=f"model.gguf is .*{kind}"):
        load(path)
