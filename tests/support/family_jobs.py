"""Jobs on a tiny model of each family. The rows owe nothing to `engine/families.py`, so that they can judge it."""

import itertools
import json
import re
from functools import cache
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from quickdit.engine.formats import PRECISIONS
from quickdit.engine.qwen_image21.benchmark.stock import as_kitchens
from quickdit.tests.support import workflows
from quickdit.tests.support.workflows import node, through

STEPS = 2
_runs = itertools.count()


class Tiny(NamedTuple):
    module: str  # under comfy.ldm
    config: dict
    text_width: int
    latent: list  # the shape of each part
    blocks: str  # a pattern of the blocks' names
    modulation: str = ""  # a pattern of the linears in a block that make its shifts, scales and gates
    conditions: dict | None = None  # the shapes of what it takes beside the text
    config_in_header: bool = False
    renamed: tuple[str, str] = ("", "")  # where published files spell a key otherwise than ComfyUI's module


_LTX = Tiny(
    "lightricks.av_model:LTXAVModel",
    {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 128, "cross_attention_dim": 256}
    | {"audio_num_attention_heads": 4, "audio_attention_head_dim": 64, "audio_cross_attention_dim": 256}
    | {"caption_channels": 32, "connector_num_attention_heads": 2, "connector_attention_head_dim": 16}
    | {"apply_gated_attention": True, "cross_attention_adaln": True}
    | {"rope_type": "split", "use_middle_indices_grid": True},
    64,
    [[1, 128, 3, 4, 4], [1, 8, 20, 16]],
    r"transformer_blocks\.\d+",
    config_in_header=True,
)
_H3 = Tiny(
    "minimax.model:MiniMaxH3Model",
    {"hidden_size": 256, "num_layers": 2, "token_refiner_num_layers": 1, "num_attention_heads": 4}
    | {"ffn_hidden_size": 512, "text_dim": 64, "time_embed_hidden_size": 256, "time_embed_dim": 256},
    64,
    [[1, 24, 3, 8, 8], [1, 32, 2, 8]],
    r"blocks\.\d+",
    r"adaln_proj\.linear",
)
_WAN = Tiny(
    "wan.model:WanModel",
    {"dim": 256, "ffn_dim": 768, "num_heads": 2, "num_layers": 2},
    4096,
    [[1, 16, 3, 8, 8]],
    r"blocks\.\d+",
)
_FLUX = Tiny(
    "flux.model:Flux",
    {"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 256, "hidden_size": 256}
    | {"mlp_ratio": 4.0, "num_heads": 2, "depth": 1, "depth_single_blocks": 1, "axes_dim": [16, 56, 56]}
    | {"theta": 10000, "patch_size": 2, "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []},
    256,
    [[1, 16, 16, 16]],
    r"(double|single)_blocks\.\d+",
    r"(img_mod|txt_mod|modulation)\.lin",
    {"pooled_output": [1, 768]},
    renamed=("_norm.weight", "_norm.scale"),
)
TINY = {
    "ltx-2.3": _LTX,
    "ltx-2.5": _LTX._replace(config=_LTX.config | {"ff_bias": False}),
    "h3": _H3,
    "h3-pruned": _H3._replace(config=_H3.config | {"time_embed_dim": 8, "adaln_curve_grid": 16}),
    "z-image": Tiny(
        "lumina.model:NextDiT",
        {"in_channels": 16, "dim": 256, "n_layers": 2, "n_heads": 2, "ffn_dim_multiplier": 8 / 3, "qk_norm": True}
        | {"cap_feat_dim": 256, "axes_dims": [32, 48, 48], "z_image_modulation": True, "pad_tokens_multiple": 32},
        256,
        [[1, 16, 16, 16]],
        r"layers\.\d+",
        r"adaLN_modulation\.0",
    ),
    "wan": _WAN,
    "wan-i2v": _WAN._replace(
        config=_WAN.config | {"model_type": "i2v", "in_dim": 36},
        conditions={"concat_latent_image": [1, 16, 3, 8, 8], "clip_vision_output": [1, 17, 1280]},
    ),
    "krea-2": Tiny(
        "krea2.model:SingleStreamDiT",
        {"features": 256, "heads": 2, "kvheads": 1, "layers": 2, "txtdim": 80, "txtlayers": 3},
        240,
        [[1, 16, 1, 16, 16]],
        r"blocks\.\d+",
    ),
    "flux-1": _FLUX,
    "flux-2": _FLUX._replace(
        config=_FLUX.config
        | {"in_channels": 128, "out_channels": 128, "vec_in_dim": None, "mlp_ratio": 3.0, "axes_dim": [32] * 4}
        | {"patch_size": 1, "qkv_bias": False, "ops_bias": False, "global_modulation": True, "mlp_silu_act": True},
        latent=[[1, 128, 8, 8]],
        conditions=None,
    ),
    "qwen-image": Tiny(
        "qwen_image.model:QwenImageTransformer2DModel",
        {"num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 256},
        256,
        [[1, 16, 1, 16, 16]],
        r"transformer_blocks\.\d+",
        r"(img|txt)_mod\.1",
    ),
}

# Not one for each family: variants that need a test of their own, and a model that QuickDiT does not know.
_ROWS = TINY | {
    "h3-uneven": _H3._replace(config=_H3.config | {"time_embed_dim": 384}),  # as the real 2,688: no multiple of 256
    "wan-vace": _WAN._replace(
        module="wan.model:VaceWanModel",
        config=_WAN.config | {"vace_layers": 1, "vace_in_dim": 96},
        blocks=r"(vace_)?blocks\.\d+(?!\.(before|after)_proj)",
    ),
    "hunyuan-video": Tiny(
        "hunyuan_video.model:HunyuanVideo",
        {key: value for key, value in _FLUX.config.items() if key != "txt_ids_dims"}
        | {"patch_size": [1, 2, 2], "byt5": False, "meanflow": False, "use_cond_type_embedding": False}
        | {"vision_in_dim": None, "meanflow_sum": False},
        256,
        [[1, 16, 3, 8, 8]],
        _FLUX.blocks,
        _FLUX.modulation,
        {"pooled_output": [1, 768], "attention_mask": [1, 9]},
    ),
}


def float_file(comfyui, family):
    """The name of the family's bf16 file, which is written when it is first asked for."""
    row, path = _ROWS[family], comfyui.models / f"tiny-{family}.safetensors"
    if not path.exists():
        metadata = {"config": json.dumps({"transformer": row.config})} if row.config_in_header else {}
        inputs = {"module": f"comfy.ldm.{row.module}", "config": json.dumps(row.config)}
        write = node("StandInWriteModel", path=str(path), metadata=json.dumps(metadata), **inputs)
        assert (error := comfyui.run({"write": write}).error) is None, error
        if any(row.renamed):
            save_file({key.replace(*row.renamed): x.clone() for key, x in load_file(path).items()}, path)
    return path.name


def weights_of(comfyui, family):
    return load_file(comfyui.models / float_file(comfyui, family))


def save_model(comfyui, family, name, tensors, **metadata):
    """Other tensors, with the header of the family's file. `name` is relative to diffusion_models."""
    with safe_open(comfyui.models / float_file(comfyui, family), "pt") as file:
        save_file(tensors, comfyui.models / name, (file.metadata() or {}) | metadata or None)
    return name


def block_linears(family, weights, modulation=False):
    """Those of attention and the MLPs, or else those of modulation. LTX's gates, of one row a head, are neither."""
    row = _ROWS[family]
    return [
        key.removesuffix(".weight")
        for key, x in weights.items()
        if (match := re.fullmatch(rf"(?:{row.blocks})\.(?P<layer>.*)\.weight", key))
        and x.ndim == 2
        and len(x) >= 128
        and bool(re.fullmatch(row.modulation, match["layer"])) == modulation
    ]


def quantized(weights, layers, precision="int8"):
    """With these layers as comfy-kitchen quantizes them, and as stock's files hold them."""
    marker, tensors = list(json.dumps(PRECISIONS[precision].MARKER).encode()), dict(weights)
    for layer in layers:
        stored = as_kitchens(weights[f"{layer}.weight"].float(), PRECISIONS[precision]).state_dict(f"{layer}.weight")
        tensors |= {key: x.contiguous() for key, x in stored.items()}
        tensors[f"{layer}.comfy_quant"] = torch.tensor(marker, dtype=torch.uint8)
    return tensors


def rounded(weights, layers, precision):
    """The floats that `quantized` stands for."""
    keys = [f"{layer}.weight" for layer in layers]
    return weights | {k: as_kitchens(weights[k].float(), PRECISIONS[precision]).dequantize().contiguous() for k in keys}


def int8_file(comfyui, family):
    """INT8 ConvRot, with float modulation and ends, as in the official files."""
    if not (comfyui.models / (name := f"tiny-{family}-int8.safetensors")).exists():
        weights = weights_of(comfyui, family)
        save_model(comfyui, family, name, quantized(weights, block_linears(family, weights)))
    return name


def family_graph(family, name, stock=False, latent=None, **loader):
    """Samples the file `name`, through Load Diffusion Model if `stock`. The result is one flat tensor."""
    row = _ROWS[family]
    graph = workflows.sample_file(name, row.text_width, steps=STEPS, **loader)
    if row.conditions:
        more = node("StandInMoreConditions", conditioning=["text", 0], shapes=json.dumps(row.conditions))
        graph |= {"text": graph["positive"], "positive": more}
        graph["sampler"]["inputs"]["negative"] = ["positive", 0]
    return graph | {
        "model": node("UNETLoader", unet_name=name, weight_dtype="default") if stock else graph["model"],
        "latent": node("StandInLatent", shapes=json.dumps(latent or row.latent)),
        "flat": node("StandInFlatten", samples=["sampler", 0]),
        "save": node("SaveLatent", samples=["flat", 0], filename_prefix=family),
    }


def random_lora(shapes, rank=4):
    """For the layers that `shapes` names as a LoRA's keys do. It is about half as large as their weights."""
    generator, lora = torch.Generator().manual_seed(5), {}
    for layer, (rows, columns) in shapes.items():
        lora[f"{layer}.lora_B.weight"] = torch.randn(rows, rank, generator=generator) * rank**-0.5 / 2
        lora[f"{layer}.lora_A.weight"] = torch.randn(rank, columns, generator=generator) * columns**-0.5
    return lora


def save_lora(comfyui, name, tensors):
    if not (path := comfyui.base / "models" / "loras" / name).exists():  # ComfyUI may have it open
        save_file(tensors, path)
    return name


def lora_file(comfyui, family):
    """On every linear of every block, modulation too."""
    weights = weights_of(comfyui, family)
    layers = block_linears(family, weights) + block_linears(family, weights, modulation=True)
    shapes = {f"diffusion_model.{layer}": weights[f"{layer}.weight"].shape for layer in sorted(layers)}
    return save_lora(comfyui, f"tiny-{family}.safetensors", random_lora(shapes))


def with_lora(graph, name, loader="LoraLoaderModelOnly"):
    return through(graph, loader, lora_name=name, strength_model=1.0)


@cache
def on_stock(comfyui, family, name, lora=None):
    job = family_graph(family, name, stock=True)
    return comfyui.run(with_lora(job, lora) if lora else job).latent()


def quantized_layers(comfyui, graph):
    """The precision of each layer of the graph's model that is not float."""
    report = node("StandInQuantizedLayers", model=["model", 0], run=next(_runs))
    result = comfyui.run({"model": graph["model"], "report": report})
    assert result.error is None, result.error
    return json.loads(re.search("quantized layers: (.*)", result.log)[1])
