"""The families' files as people have them, and the models that are handed to ComfyUI's own loader."""

import json
import re
import shutil
from itertools import count

import psutil
import pytest
import torch
from safetensors.torch import save_file

from quickdit.engine.families import family_with
from quickdit.tests.support.bad_files import other_parts
from quickdit.tests.support.devices import DEVICE
from quickdit.tests.support.fake_hub import sha256
from quickdit.tests.support.family_jobs import (
    TINY,
    block_linears,
    family_graph,
    float_file,
    int8_file,
    lora_file,
    on_stock,
    quantized,
    rounded,
    save_model,
    weights_of,
    with_lora,
)
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.quantized_sources import in_fp8, source_file
from quickdit.tests.support.small_jobs import loading
from quickdit.tests.support.workflows import node, through

_numbers = count()
HANDED_OVER = "to ComfyUI's own loader, because"


def all_in_one(comfyui, family, name, **others):
    """In checkpoints, with ComfyUI's VAE for models that work on pixels."""
    (comfyui.base / "models" / "checkpoints" / name).parent.mkdir(parents=True, exist_ok=True)
    tensors = {f"model.diffusion_model.{key}": x for key, x in weights_of(comfyui, family).items()}
    path = save_model(
        comfyui, family, f"../checkpoints/{name}", tensors | {"vae.pixel_space_vae": torch.ones(())} | others
    )
    return sha256((comfyui.models / path).read_bytes())


def test_a_checkpoint_gives_us_its_model_and_load_checkpoint_its_vae_under_one_pin(comfyui):
    digest = all_in_one(comfyui, "ltx-2.3", name := "video/whole.safetensors")
    pins = f"{digest}  checkpoints/{name}\n"
    vae = {
        "checkpoint": node("CheckpointLoaderSimple", ckpt_name=name),
        "picture": node("EmptyImage", width=8, height=8, batch_size=1, color=0),
        "encode": node("VAEEncode", pixels=["picture", 0], vae=["checkpoint", 2]),
        "save picture": node("SaveLatent", samples=["encode", 0], filename_prefix="picture"),
    }
    job = family_graph("ltx-2.3", f"checkpoints/{name}", sha256=digest) | vae
    result = comfyui.run(job | {"pins": node("QuickDiTPins", pins=pins)})
    assert torch.equal(result.latent(), comfyui.run(family_graph("ltx-2.3", float_file(comfyui, "ltx-2.3"))).latent())
    assert "save picture" in result.outputs
    assert result.outputs["pins"]["pins"] == [pins]
    assert f"checkpoints/{name}" in str(comfyui.request("/object_info/QuickDiTLoader")).replace("\\\\", "/")
    for spelling in (f"checkpoints/{name}", f" checkpoints\\{name}".replace("/", "\\"), name):
        refused = comfyui.run(loading(spelling) | {"pins": node("QuickDiTPins", pins="0" * 64 + pins[64:])})
        assert refused.error.startswith(f"checkpoints/{name} is not the pinned file")


def test_checkpoints_is_no_way_out_of_the_model_folders_nor_to_a_pickle(comfyui):
    (folder := comfyui.base / "models" / "checkpoints").mkdir(exist_ok=True)
    outside = shutil.copy(comfyui.models / float_file(comfyui, "wan"), comfyui.base / "models" / "beside.safetensors")
    torch.save({"a": torch.ones(1)}, folder / "old.ckpt")
    names = ["../beside.safetensors", "..\\beside.safetensors", "..", f"/{outside}", "old.ckpt"]
    for name in (*(f"checkpoints/{name}" for name in names), "checkpoints", "loras/../beside.safetensors"):
        assert "is not in ComfyUI's diffusion_models folders" in comfyui.run(loading(name)).error
    assert "nor among the safetensors files in checkpoints" in comfyui.run(loading("checkpoints/old.ckpt")).error


@pytest.mark.slow
def test_a_name_in_diffusion_models_comes_before_its_namesake_in_checkpoints(comfyui):
    name = float_file(comfyui, "wan")
    digest = all_in_one(comfyui, "wan", name)
    shown = [comfyui.run(loading(x)).outputs["model"]["sha256"] for x in (name, f"checkpoints/{name}")]
    assert shown == [[sha256((comfyui.models / name).read_bytes())], [digest]]


@pytest.mark.parametrize("precision", ["auto", "int4"])
def test_another_model_is_pinned_and_handed_over_with_a_notice(comfyui, precision):
    """HunyuanVideo has Flux's blocks, under the same names."""
    name = float_file(comfyui, family := "hunyuan-video")
    digest = sha256((comfyui.models / name).read_bytes())
    result = comfyui.run(family_graph(family, name, precision=precision, sha256=digest))
    assert torch.equal(result.latent(), on_stock(comfyui, family, name))
    assert [f"{HANDED_OVER} there are no kernels for this model" in text for text in result.warnings] == [True]
    assert result.texts["model"].endswith(f"as pinned: {digest}")
    refused = comfyui.run(family_graph(family, name, precision=precision, sha256="0" * 64))
    assert "is not the pinned file" in refused.error and "model_type" not in refused.log


@pytest.mark.parametrize("precision", ["auto", "comfyui"])
def test_another_models_checkpoint_keeps_the_marks_that_load_checkpoint_reads(comfyui, precision):
    name = f"marked-{precision}.safetensors"
    digest = all_in_one(comfyui, family := "hunyuan-video", name, v_pred=torch.zeros(0))
    job = family_graph(family, f"checkpoints/{name}", precision=precision, sha256=digest)
    result = comfyui.run(through(job, "StandInSecondCopy", path="", replacement=""))
    assert re.findall(r"v-prediction: (True|False)", result.log) == ["True", "True"]
    assert torch.equal(result.latent(), on_stock(comfyui, family, float_file(comfyui, family)))


def test_a_lora_a_vae_or_a_text_encoder_picked_by_mistake_is_named(comfyui):
    for number, (content, message) in enumerate(other_parts()):
        (path := comfyui.models / f"part{number}.safetensors").write_bytes(content)
        error = comfyui.run(loading(path.name)).error
        assert path.name in error and message in error


_FLUX, _WAN, _Z = (TINY[family].config for family in ("flux-1", "wan", "z-image"))
_CHROMA = {key: value for key, value in _FLUX.items() if key != "guidance_embed"}


@pytest.mark.parametrize(
    "module, config, family",
    [
        ("chroma.model:Chroma", _CHROMA | {"in_dim": 64, "out_dim": 256, "hidden_dim": 256, "n_layers": 1}, None),
        ("flux.model:Flux", _FLUX | {"final_layer": False}, None),  # as in a ControlNet
        ("lumina.model:NextDiT", _Z | {"z_image_modulation": False, "pad_tokens_multiple": None}, None),
        ("lens.model:LensTransformer2DModel", {"num_layers": 1}, None),
        ("flux.model:Flux", _FLUX | {"yak_mlp": True, "txt_norm": True}, "Flux"),  # Ovis
        ("wan.model:WanModel_S2V", _WAN | {"audio_inject_layers": [0]}, "Wan"),
        ("wan.model_animate:AnimateWanModel", _WAN | {"num_layers": 5}, "Wan"),
    ],
    ids=["Chroma", "Flux ControlNet", "Lumina 2", "Lens", "Ovis", "Wan S2V", "Wan Animate"],
)
def test_a_look_alike_is_of_a_family_only_if_it_has_that_familys_blocks(comfyui, module, config, family):
    job = node("StandInShapes", module=f"comfy.ldm.{module}", config=json.dumps(config), run=next(_numbers))
    shapes = json.loads(re.search("shapes: (.*)", comfyui.run({"shapes": job}).log)[1])
    found = family_with(shapes)
    assert (found and found.name) == family
    if found:
        ours = {key.split(".")[0] for key in shapes if found.is_ours(key.removesuffix(".weight"))}
        assert ours in ({"blocks"}, {"double_blocks", "single_blocks"})


@pytest.mark.slow
def test_a_file_with_diffusers_names_is_handed_over_with_advice(comfyui):
    tensors = {}
    for key, weight in weights_of(comfyui, "z-image").items():
        if "qkv" in key:
            tensors |= {
                key.replace("qkv", f"to_{x}"): part.clone() for x, part in zip("qkv", weight.chunk(3), strict=True)
            }
        else:
            key = re.sub(r"^(x_embedder|final_layer)", r"all_\1.2-1", key).replace(
                "attention.out", "attention.to_out.0"
            )
            tensors[re.sub(r"([qk])_norm", r"norm_\1", key)] = weight
    result = comfyui.run(family_graph("z-image", save_model(comfyui, "z-image", "z-diffusers.safetensors", tensors)))
    assert torch.equal(result.latent(), on_stock(comfyui, "z-image", float_file(comfyui, "z-image")))
    assert f"{HANDED_OVER} the file has diffusers' names for the layers of Z-Image" in result.warnings[0]


@pytest.mark.slow
def test_wans_own_folder_of_shards_runs_unless_it_lacks_blocks(comfyui):
    weights, folder = weights_of(comfyui, "wan"), comfyui.models / "wan shards"
    places = {key: f"diffusion_pytorch_model-0000{1 + ('.1.' in key)}-of-00002.safetensors" for key in weights}
    folder.mkdir()
    for shard in set(places.values()):
        save_file({key: x for key, x in weights.items() if places[key] == shard}, folder / shard)
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps({"num_layers": 3}))
    assert "holds only 2 of the 3 blocks" in comfyui.run(family_graph("wan", folder.name)).error
    (folder / "config.json").write_text(json.dumps({"num_layers": 2}))
    results = (comfyui.run(family_graph("wan", name)).latent() for name in (folder.name, float_file(comfyui, "wan")))
    assert torch.equal(*results)


@pytest.mark.parametrize("family", ["h3", "z-image", "krea-2", "flux-1", "qwen-image", "wan"])
@pytest.mark.slow
def test_a_file_whose_first_and_last_layers_are_packed_too_runs_at_its_true_widths(comfyui, family):
    weights = weights_of(comfyui, family)
    matrices = [key.removesuffix(".weight") for key, x in weights.items() if key.endswith(".weight") and x.ndim == 2]
    layers = [layer for layer in matrices if not any(size % 16 for size in weights[f"{layer}.weight"].shape)]
    name = save_model(comfyui, family, f"packed-{family}.safetensors", quantized(weights, layers, "nvfp4"))
    decoded = save_model(comfyui, family, f"unpacked-{family}.safetensors", rounded(weights, layers, "nvfp4"))
    for precision in ("auto", "exact"):
        result = comfyui.run(family_graph(family, name, precision=precision))
        error = relative_error(result.latent(), on_stock(comfyui, family, decoded))
        assert error < {"auto": 0.12, "exact": 0.02}[precision]


@pytest.mark.parametrize("scaled", [False, True], ids=["plain", "scaled"])
@pytest.mark.slow
def test_wans_fp8_files_run_as_on_stock_or_in_the_precision_that_is_named(comfyui, scaled):
    weights = weights_of(comfyui, "wan")
    tensors = {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)} if scaled else {}
    for layer in block_linears("wan", weights):
        scale = weights[f"{layer}.weight"].float().abs().max() / 448 if scaled else 1
        tensors[f"{layer}.weight"] = (weights[f"{layer}.weight"] / scale).to(torch.float8_e4m3fn)
        tensors |= {f"{layer}.scale_weight": scale} if scaled else {}
    name = save_model(comfyui, "wan", f"wan-fp8-{scaled}.safetensors", weights | tensors)
    expected = on_stock(comfyui, "wan", name)
    left = comfyui.run(family_graph("wan", name))
    assert relative_error(left.latent(), expected) < 1e-4
    assert left.warnings[0].endswith("choose the precision int8.")
    named = comfyui.run(family_graph("wan", name, precision="int8"))
    assert "40 of 40 int8 layer calls" in named.texts["sampler"]
    assert relative_error(named.latent(), expected) < (
        0.03 if DEVICE.type == "cpu" else 0.08
    )  # on a GPU stock rounds to FP8


@pytest.mark.parametrize("precision", ["auto", "int8"])
@pytest.mark.slow
def test_an_old_scaled_fp8_file_keeps_its_scales_where_comfyui_cannot_map_it(comfyui, precision):
    """As it cannot map shards either."""
    name = source_file(comfyui, "old-fp8")
    renamed = shutil.copy(comfyui.models / name, comfyui.models / f"old-fp8-{precision}.bin").name
    result = comfyui.run(family_graph("flux-1", renamed, precision=precision))
    assert relative_error(result.latent(), on_stock(comfyui, "flux-1", name)) < 0.08


@pytest.mark.slow
def test_a_named_precision_says_why_it_leaves_layers_that_the_file_wants_in_full_precision(comfyui):
    weights = weights_of(comfyui, "wan")
    tensors, marker = in_fp8(weights, "weight_scale"), {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}
    layers = {key.removesuffix(".weight_scale"): marker for key in tensors.keys() - weights.keys()}
    name = save_model(
        comfyui, "wan", "full.safetensors", tensors, _quantization_metadata=json.dumps({"layers": layers})
    )
    (warning,) = comfyui.run(loading(name, precision="int4")).warnings
    assert "to ComfyUI, because the file keeps them in full precision: blocks.0.self_attn.q" in warning


@pytest.fixture
def card(comfyui):
    def pretend(dtypes="", faulty=""):
        assert comfyui.run({"card": node("StandInCardDtypes", dtypes=dtypes, faulty=faulty)}).error is None

    yield pretend
    pretend()


@pytest.mark.parametrize("family, dtypes", [("wan", "bf16 fp16"), ("flux-1", "fp16")])
@pytest.mark.slow
def test_the_self_check_is_in_the_dtype_that_comfyui_runs_the_model_in(comfyui, card, family, dtypes):
    source = comfyui.models / float_file(comfyui, family)
    for faulty, fails in (("bfloat16", False), ("float16", True)):
        card(dtypes, faulty)
        result = comfyui.run(loading(shutil.copy(source, comfyui.models / f"{faulty}-{source.name}").name))
        assert "model weight dtype torch.float16" in result.log or "manual cast: torch.float16" in result.log
        assert any("goes on with exact, because a kernel is wrong" in text for text in result.warnings) == fails


@pytest.mark.parametrize("precision, bound", [("int8", 0.02), ("mxfp8", 0.05), ("int4-a4", 0.15), ("nvfp4", 0.15)])
@pytest.mark.slow
def test_z_image_in_fp16_stays_finite_with_a_gate_past_the_largest_fp16(comfyui, card, precision, bound):
    weights = weights_of(comfyui, "z-image")
    weights["layers.0.ffn_norm1.weight"].fill_(64)  # ComfyUI allows fp16 only where this one varies little
    for gate in ("w1", "w3"):
        weights[f"layers.0.feed_forward.{gate}.weight"][5] *= 2000
    name = save_model(comfyui, "z-image", f"z-large-{precision}.safetensors", weights)
    in_fp32 = comfyui.run(family_graph("z-image", name, stock=True)).latent()
    card("fp16")
    name = shutil.copy(comfyui.models / name, comfyui.models / f"fp16-{name}").name
    clamped, result = (
        comfyui.run(family_graph("z-image", name, stock, precision=precision)) for stock in (True, False)
    )
    assert "manual cast: torch.float16" in result.log
    assert relative_error(clamped.latent(), in_fp32) > 0.05  # so the clamps were needed
    assert relative_error(result.latent(), clamped.latent()) < bound
    assert "20 of 20" in result.texts["sampler"]


@pytest.mark.slow
def test_two_models_in_one_workflow_give_equal_bits_and_flat_ram_three_times(comfyui):
    """As Wan 2.2's experts for high and low noise, each with a LoRA."""
    high, low, lora = float_file(comfyui, "wan"), int8_file(comfyui, "wan"), lora_file(comfyui, "wan")

    def two_models():
        job = with_lora(family_graph("wan", high), lora)
        second = job["sampler"]["inputs"] | {"model": ["low lora", 0], "latent_image": ["sampler", 0], "denoise": 0.5}
        return job | {
            "low": family_graph("wan", low)["model"],
            "low lora": node("LoraLoaderModelOnly", model=["low", 0], lora_name=lora, strength_model=1.0),
            "second": node("KSampler", **second),
            "flat": node("StandInFlatten", samples=["second", 0]),
            "report": node("StandInDescribe", model=["low lora", 0], run=next(_numbers)),
        }

    results, held = [], []
    for _ in range(3):
        results.append(comfyui.run(two_models()))
        tensors = int(re.search(r"(\d+) bytes of tensors", results[-1].log)[1])
        held.append((tensors, psutil.Process(comfyui.pid).memory_info().rss))
    assert all(torch.equal(result.latent(), results[0].latent()) for result in results)
    assert all("40 of 40" in result.texts[name] for result in results for name in ("sampler", "second"))
    assert not any("QuickDiT opened" in result.log for result in results[1:])
    assert held[2][0] - held[1][0] < 1e5  # one model is 7 MB
    assert held[2][1] - held[1][1] < 5e6
