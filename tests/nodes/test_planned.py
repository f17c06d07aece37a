"""`plan`'s weights and tokens, against what the real ComfyUI counts."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from quickdit.cli import main
from quickdit.engine.families import LTX, family_of, open_model_file
from quickdit.engine.family_memory import file_sizes, ltx_linears
from quickdit.engine.files.model_files import find_files
from quickdit.engine.formats import PRECISIONS
from quickdit.kernels.operations import operations_for
from quickdit.tests.support.devices import DEVICE
from quickdit.tests.support.family_jobs import TINY, family_graph, float_file
from quickdit.tests.support.quantized_sources import SOURCES, source_file
from quickdit.tests.support.workflows import node, through

pytestmark = pytest.mark.slow


def assert_same_size(comfyui, family, name, precision):
    loader = family_graph(family, name, precision=precision)["model"]
    result = comfyui.run({"model": loader, "size": node("StandInModelSize", model=["model", 0])})
    runs_as = PRECISIONS[precision].runs_as(operations_for(DEVICE).tuning, False, "")[0]
    with open_model_file(find_files(comfyui.models / name)) as checkpoint:  # this ComfyUI computes in fp32
        planned = file_sizes(checkpoint, family_of(checkpoint), runs_as, True, torch.float32).weight_bytes
    assert planned == pytest.approx(int(re.search(r"model size: (\d+)", result.log)[1]), rel=0.002)


@pytest.mark.parametrize(
    "family, precision", sorted({(x, "int4") for x in TINY} | {("qwen-image", x) for x in PRECISIONS})
)
def test_the_weights_are_comfyuis_model_size(comfyui, family, precision):
    assert_same_size(comfyui, family, float_file(comfyui, family), precision)


@pytest.mark.parametrize(
    "kind, precision", [*((x, "int8") for x in SOURCES), *((x, "exact") for x in SOURCES if x != "plain-fp8")]
)
def test_so_are_those_of_a_quantized_file(comfyui, kind, precision):
    """Under `exact`, plain FP8 would stay as it is, but this ComfyUI is told to widen it."""
    assert_same_size(comfyui, "flux-1", source_file(comfyui, kind), precision)


def assert_same_tokens(comfyui, capsys, family, name, layer, latent_node, **inputs):
    inputs |= {"width": 168, "height": 104}  # which is no whole number of any model's patches
    graph = through(family_graph(family, name, stock=True), "StandInCountRows", layer=layer)
    latent = node("StandInEmptyLatent", name=latent_node, inputs=json.dumps(inputs))
    result = comfyui.run(graph | {"latent": latent})
    assert result.error is None, result.error
    size = ["--size", "168x104", "--frames", str(inputs.get("length", 1))]
    assert main(["plan", "model", str(comfyui.models / name), *size, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == int(re.search(r"rows: (\d+)", result.log)[1])


@pytest.mark.parametrize(
    "family, layer, latent_node, inputs",
    [
        ("ltx-2.5", "patchify_proj", "EmptyLTXVLatentVideo", {"length": 20}),
        *(("h3", "video_patch_proj", "EmptyMiniMaxH3LatentAV", {"length": length}) for length in (1, 22, 23)),
        ("wan", "blocks.0.self_attn.q", "EmptyHunyuanLatentVideo", {"length": 12, "batch_size": 1}),
        ("z-image", "x_embedder", "EmptySD3LatentImage", {}),
        ("krea-2", "first", "EmptySD3LatentImage", {}),
        ("flux-1", "img_in", "EmptySD3LatentImage", {}),
        ("flux-2", "img_in", "EmptyFlux2LatentImage", {}),
        ("qwen-image", "img_in", "EmptySD3LatentImage", {}),
    ],
)
def test_the_tokens_are_the_rows_that_the_model_sees(comfyui, capsys, family, layer, latent_node, inputs):
    assert_same_tokens(comfyui, capsys, family, float_file(comfyui, family), layer, latent_node, **inputs)


def test_wan_22_5b_has_a_coarser_latent(comfyui, capsys):
    row, name = TINY["wan"], "tiny-wan-5b.safetensors"
    inputs = {"module": f"comfy.ldm.{row.module}", "config": json.dumps(row.config | {"in_dim": 48, "out_dim": 48})}
    comfyui.run({"write": node("StandInWriteModel", path=str(comfyui.models / name), metadata="{}", **inputs)})
    latent = {"vae": None, "length": 9, "batch_size": 1}
    assert_same_tokens(comfyui, capsys, "wan", name, "blocks.0.self_attn.q", "Wan22ImageToVideoLatent", **latent)


def test_ltxs_layers_without_a_file_are_those_of_comfyuis_module(comfyui):
    config = TINY["ltx-2.5"].config | {"audio_num_attention_heads": 2, "audio_cross_attention_dim": 128}
    inputs = {"module": f"comfy.ldm.{TINY['ltx-2.5'].module}", "config": json.dumps(config), "metadata": "{}"}
    comfyui.run({"write": node("StandInWriteModel", path=str(path := comfyui.base / "ltx.safetensors"), **inputs)})
    shapes = {key.removesuffix(".weight"): x.shape for key, x in load_file(path).items()}
    assert ltx_linears(2, 256, 128) == {layer: shape for layer, shape in shapes.items() if LTX.is_ours(layer)}
