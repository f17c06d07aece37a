"""LoRAs as they are published for the families, against ComfyUI's own loader."""

import pytest
import torch

from quickdit.engine.formats import PRECISIONS
from quickdit.tests.support.family_jobs import (
    family_graph,
    float_file,
    int8_file,
    lora_file,
    on_stock,
    random_lora,
    save_lora,
    weights_of,
    with_lora,
)
from quickdit.tests.support.measures import relative_error

BYPASS = "LoraLoaderBypassModelOnly"
PARTS = {
    "flux-1": ["transformer.transformer_blocks.0.attn.to_v", "transformer.single_transformer_blocks.0.attn.to_v"],
    "z-image": ["diffusion_model.layers.0.attention.to_v", "diffusion_model.layers.1.attention.to_v"],
}


def share_applied(comfyui, family, lora, job, loader="LoraLoaderModelOnly"):
    """How much of the change that the LoRA makes on stock with the float file it makes in this job."""
    name = float_file(comfyui, family)
    expected = on_stock(comfyui, family, name, lora) - on_stock(comfyui, family, name)
    change = comfyui.run(with_lora(job(), lora, loader)).latent() - comfyui.run(job()).latent()
    return (change @ expected / expected.square().sum()).item()


def lora_on_parts(comfyui, family):
    """Three times as strong as the others, so that its change outweighs the noise of 4 bits."""
    lora = random_lora(dict.fromkeys(PARTS[family], (256, 256)))
    return save_lora(comfyui, f"parts-{family}.safetensors", {k: 3**0.5 * x for k, x in lora.items()})


@pytest.mark.parametrize("file, precision", [(float_file, "auto"), (int8_file, "auto"), (int8_file, "exact")])
def test_h3_takes_a_bypass_lora_on_fc2_alone_whose_forward_its_mlp_skips(comfyui, file, precision):
    shapes = {f"diffusion_model.blocks.{n}.mlp.fc2": (256, 512) for n in (0, 1)}
    lora, name = save_lora(comfyui, "fc2.safetensors", random_lora(shapes)), file(comfyui, "h3")
    share = share_applied(comfyui, "h3", lora, lambda: family_graph("h3", name, precision=precision), BYPASS)
    assert share == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("precision, bound", [("exact", 1e-4), ("int8", 0.03)])
@pytest.mark.slow
def test_a_pruned_h3_takes_the_full_models_lora_but_for_its_modulation(comfyui, precision, bound):
    name, lora = float_file(comfyui, "h3-pruned"), lora_file(comfyui, "h3")
    result = comfyui.run(with_lora(family_graph("h3-pruned", name, precision=precision), lora))
    assert relative_error(result.latent(), on_stock(comfyui, "h3-pruned", name, lora)) < bound
    assert relative_error(result.latent(), on_stock(comfyui, "h3-pruned", name)) > 0.1
    assert "do not fit this model's weights" in result.warnings[0]
    assert "blocks.0.adaln_proj.linear" in result.warnings[0]


@pytest.mark.parametrize("precision, bound", [("exact", 1e-4), ("int8", 0.04)])
@pytest.mark.slow
def test_wan_text_to_video_takes_a_lora_with_diffs_and_keys_of_the_image_model(comfyui, precision, bound):
    """As the distilling LoRAs are: the difference between two whole models, low-rank only for the matrices."""
    matrices, diffs = {}, {}
    for key, weight in weights_of(comfyui, "wan-i2v").items():
        layer, _, part = f"diffusion_model.{key}".rpartition(".")
        if part == "weight" and weight.ndim == 2:
            matrices[layer] = weight.shape
        elif suffix := {"weight": "diff", "bias": "diff_b"}.get(part):
            diffs[f"{layer}.{suffix}"] = torch.randn(weight.shape) / 5
    name, lora = float_file(comfyui, "wan"), save_lora(comfyui, "distill.safetensors", random_lora(matrices) | diffs)
    result = comfyui.run(with_lora(family_graph("wan", name, precision=precision), lora))
    assert relative_error(result.latent(), on_stock(comfyui, "wan", name, lora)) < bound
    without_diffs = save_lora(comfyui, "distill-matrices.safetensors", random_lora(matrices))
    assert relative_error(result.latent(), on_stock(comfyui, "wan", name, without_diffs)) > 0.1
    dropped, misfits = result.warnings[:2]
    assert "found no layer for these keys" in dropped and "_img" in dropped
    assert "do not fit" in misfits and "patch_embedding.weight" in misfits


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", PARTS)
@pytest.mark.slow
def test_a_lora_on_a_part_of_a_fused_layer_changes_that_part(comfyui, family, precision):
    name, lora = float_file(comfyui, family), lora_on_parts(comfyui, family)
    share = share_applied(comfyui, family, lora, lambda: family_graph(family, name, precision=precision))
    assert share == pytest.approx(1, abs=0.15 if PRECISIONS[precision].BITS < 8 else 0.02)


def test_a_bypass_lora_on_a_part_of_a_fused_layer_is_dropped_as_on_stock_but_with_a_warning(comfyui):
    name, lora = float_file(comfyui, "z-image"), lora_on_parts(comfyui, "z-image")
    result = comfyui.run(with_lora(family_graph("z-image", name, precision="exact"), lora, BYPASS))
    stock = comfyui.run(with_lora(family_graph("z-image", name, stock=True), lora, BYPASS))
    assert relative_error(result.latent(), stock.latent()) < 1e-4
    assert "Add it with Load LoRA instead: diffusion_model.layers.0.attention.qkv.weight" in result.warnings[0]


@pytest.mark.slow
def test_flux_takes_a_control_lora_that_widens_its_first_layer(comfyui):
    tensors = random_lora({"img_in": (256, 128), "single_blocks.0.linear1": (1792, 256)})
    tensors["single_blocks.0.norm.key_norm.scale"] = torch.full((128,), 2.0)
    name, lora = float_file(comfyui, "flux-1"), save_lora(comfyui, "control.safetensors", tensors)
    result = comfyui.run(with_lora(family_graph("flux-1", name, attention="exact"), lora))
    assert relative_error(result.latent(), on_stock(comfyui, "flux-1", name, lora)) < 0.03
    assert relative_error(result.latent(), on_stock(comfyui, "flux-1", name)) > 0.1
    assert len(result.warnings) == 1  # the count of calls


def test_another_familys_lora_is_refused(comfyui):
    job = with_lora(family_graph("wan", float_file(comfyui, "wan")), lora_file(comfyui, "krea-2"))
    assert "No key of this LoRA fits Wan" in comfyui.run(job).error
