"""GGUF files through the loader nodes, against ComfyUI's own loader on the weights that the `gguf` package decodes."""

import itertools
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from quickdit.tests.support import family_jobs
from quickdit.tests.support.comfyui import ComfyUI
from quickdit.tests.support.fake_hub import REPO, REVISION, sha256
from quickdit.tests.support.family_jobs import TINY, block_linears, family_graph, lora_file, weights_of, with_lora
from quickdit.tests.support.gguf_files import as_in_cpp, write_gguf
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.small_jobs import graph, loading, unload
from quickdit.tests.support.workflows import node


def header_of(family):
    row = TINY[family]
    return {"config": json.dumps({"transformer": row.config})} if row.config_in_header else {}


def gguf_and_decoded(comfyui, family, modulation="BF16"):
    """With every quirk at once: mixed types, quantized norms, changed shapes, a prefix, and a VAE beside the model."""
    kinds, prefix = itertools.cycle(["Q4_K", "Q5_K", "Q6_K", "Q8_0", "BF16"]), "model.diffusion_model."
    weights = {prefix + key: x for key, x in weights_of(comfyui, family).items()} | {"vae.decoder.a": torch.ones(32)}
    stem, metadata = f"{family}-{modulation}", header_of(family) | {"general.architecture": "pig"}
    fixed = {f"{prefix}{x}.weight": modulation for x in block_linears(family, weights_of(comfyui, family), True)}

    def kind(key, x):
        return fixed.get(key) or (next(kinds) if x.ndim == 2 else "Q8_0")

    decoded = write_gguf(comfyui.models / f"{stem}.gguf", weights, kind, metadata, as_in_cpp)
    return f"{stem}.gguf", family_jobs.save_model(comfyui, family, f"{stem}-decoded.safetensors", decoded)


@pytest.mark.parametrize("family", [pytest.param(x, marks=[] if x == "wan" else pytest.mark.slow) for x in TINY])
def test_each_family_is_stock_in_exact_and_any_int8_model_under_auto(comfyui, family):
    name, decoded = gguf_and_decoded(comfyui, family)
    expected = comfyui.run(family_graph(family, decoded, stock=True)).latent()
    assert relative_error(comfyui.run(family_graph(family, name, precision="exact")).latent(), expected) < 1e-4

    lora, pin = lora_file(comfyui, family), sha256((comfyui.models / name).read_bytes())
    # Under this suffix no tensor is mapped from the file, where its alignment would change the last bits of a product.
    unmapped = shutil.copy(comfyui.models / decoded, comfyui.models / f"{family}.bin").name
    expected = comfyui.run(with_lora(family_graph(family, unmapped, precision="int8"), lora)).latent()
    result = comfyui.run(with_lora(family_graph(family, name, sha256=pin), lora))
    assert torch.equal(result.latent(), expected)
    assert re.search(
        r"runs it as int8, whose weights take [\d.]+ MiB.*choose the precision int4", result.texts["model"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("precision, modulation", [("int4", "BF16"), ("int8", "Q4_K")])
def test_modulation_takes_8_bits_if_the_precision_or_the_file_has_fewer(comfyui, precision, modulation):
    name, _ = gguf_and_decoded(comfyui, family := "qwen-image", modulation)
    weights, job = weights_of(comfyui, family), family_graph(family, name, precision=precision)
    expected = dict.fromkeys(block_linears(family, weights), precision)
    expected |= dict.fromkeys(block_linears(family, weights, modulation=True), "int8")
    assert family_jobs.quantized_layers(comfyui, job) == expected
    assert comfyui.run(job).latent().isfinite().all()


@pytest.mark.slow
def test_in_bf16_as_on_a_gpu_exact_is_stock_too(comfyui, tmp_path):
    name, decoded = gguf_and_decoded(comfyui, "flux-1")
    with ComfyUI(tmp_path, ["--bf16-unet"]) as other:
        for file in (name, decoded):
            shutil.copy(comfyui.models / file, other.models)
        expected = other.run(family_graph("flux-1", decoded, stock=True)).latent()
        assert relative_error(other.run(family_graph("flux-1", name, precision="exact")).latent(), expected) < 1e-4


def test_qwen_is_listed_takes_a_lora_and_is_not_decoded_again_after_unloading(comfyui, weights):
    save_file(
        write_gguf(path := comfyui.models / "Qwen.GGUF", weights, "Q4_K"), path.with_name("qwen-decoded.safetensors")
    )
    (folder := comfyui.models.with_name("unet")).mkdir(exist_ok=True)
    shutil.copy(path, folder / "in-unet.gguf")
    listed = comfyui.request("/object_info/QuickDiTLoader")
    assert "Qwen.GGUF" in str(listed) and "in-unet.gguf" in str(listed)
    shapes = {"diffusion_model.transformer_blocks.1.attn.to_q": (256, 256)}
    lora = family_jobs.save_lora(comfyui, "for-gguf.safetensors", family_jobs.random_lora(shapes))
    expected = comfyui.run(with_lora(graph("qwen-decoded.safetensors"), lora)).latent()
    result = comfyui.run(job := with_lora(graph("Qwen.GGUF"), lora))
    assert torch.equal(result.latent(), expected)
    assert "choose the precision int4" in result.texts["model"]
    assert "a model file is opened" in result.log
    assert torch.equal(comfyui.run(with_lora(graph("in-unet.gguf"), lora)).latent(), expected)
    comfyui.run(job)
    unload(comfyui, job)
    result = comfyui.run(with_lora(graph("Qwen.GGUF", seed=1), lora))
    assert result.latent().isfinite().all()
    assert "a model file is opened" not in result.log


@pytest.mark.slow
def test_the_hub_loader_takes_a_pasted_link(comfyui, comfyui_hub, weights):
    write_gguf(path := comfyui.models / "local.gguf", weights)
    comfyui_hub.reset()
    comfyui_hub.files["a/Q8_0.gguf"] = content = path.read_bytes()
    link = f"https://huggingface.co/{REPO}/resolve/{REVISION}/a/Q8_0.gguf?download=true"

    def run(precision):
        inputs = {"repo": link, "file": "", "revision": "", "sha256": sha256(content), "attention": "auto"}
        return comfyui.run(
            graph() | {"model": node("QuickDiTHubLoader", model="custom", precision=precision, **inputs)}
        )

    assert "ComfyUI's own loader cannot read" in run("comfyui").error and not comfyui_hub.requests
    assert torch.equal(run("auto").latent(), comfyui.run(graph(path.name)).latent())


@pytest.mark.parametrize("suffix", [".gguf", ".safetensors"])
def test_what_cannot_run_says_why_under_any_name(comfyui, weights, suffix):
    def error(name, tensors, metadata=None, **loader):
        write_gguf(comfyui.models / (name + suffix), tensors, metadata=metadata)
        return comfyui.run(loading(name + suffix, **loader)).error

    def holding(*keys):
        return {key: torch.randn(4, 32) for key in keys}

    assert "a GGUF file, which ComfyUI's own loader cannot read" in error("ours", weights, precision="comfyui")
    unknown = error("unknown", holding("input_blocks.0.0.weight"), {"general.architecture": "sdxl"})
    assert "does not know (it calls itself 'sdxl'), and ComfyUI's own loader reads no GGUF" in unknown
    assert "a language model or a text encoder" in error("llm", holding("blk.0.attn_q.weight"))
    assert "a VAE" in error("vae", holding("decoder.conv_in.weight"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, lost, message",
    [
        ("ltx-2.3", "", "has lost the `config` in its metadata"),
        ("wan", "patch_embedding.weight", "lacks patch_embedding"),
    ],
)
def test_what_a_converter_lost_is_named(comfyui, family, lost, message):
    write_gguf(
        comfyui.models / (name := f"lost-{family}.gguf"),
        {k: x for k, x in weights_of(comfyui, family).items() if k != lost},
    )
    assert message in comfyui.run(family_graph(family, name)).error


@pytest.mark.slow
@pytest.mark.parametrize("problem", ["", "this GPU has 7.5"])
def test_a_renamed_file_runs_also_where_auto_would_hand_over(comfyui, machine, problem):
    name, _ = gguf_and_decoded(comfyui, "wan")
    expected = comfyui.run(family_graph("wan", name)).latent()
    machine(launch_problem=problem)
    for suffix in (".gguf", ".safetensors"):
        copy = shutil.copy(comfyui.models / name, comfyui.models / f"renamed{len(problem)}{suffix}")
        assert torch.equal(comfyui.run(family_graph("wan", copy.name)).latent(), expected)
