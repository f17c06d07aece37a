"""A file's `comfy_attention.config` tensors, each of which names the attention that ComfyUI prefers for a block."""

import json

import pytest
import torch
from safetensors.torch import load_file

from quickdit.cli import main
from quickdit.demo import MODEL_PATH, is_demo
from quickdit.engine import load
from quickdit.engine.qwen_image21.loading import load_denoiser

INT8, OTHER = {"attention": "comfy_kitchen_int8"}, {"attention": "unheard_of", "tau": 1.5}


def hints(by_block):
    return {
        f"transformer_blocks.{block}.attn.comfy_attention.config": torch.tensor(
            list(hint if isinstance(hint, bytes) else json.dumps(hint).encode()), dtype=torch.uint8
        )
        for block, hint in by_block.items()
    }


@pytest.mark.parametrize(
    "by_block, exact",
    [
        ({}, set()),
        ({0: INT8, 1: INT8}, set()),
        ({1: INT8}, {0}),
        ({0: [OTHER, INT8], 1: OTHER}, {1}),
        ({0: OTHER, 1: []}, set()),
    ],
)
def test_blocks_without_an_8_bit_hint_are_exact_if_others_have_one(weights, saved, caplog, by_block, exact):
    file = {f"model.diffusion_model.{key}": x for key, x in (weights | hints(by_block)).items()}
    assert load_denoiser(saved(file), device="cpu").config.exact_blocks == exact
    assert not caplog.text


def test_a_hint_for_a_block_that_was_cut_off_adds_no_block(weights, saved):
    config = load_denoiser(saved(weights | hints({2: INT8})), device="cpu").config
    assert (config.blocks, config.exact_blocks) == (2, set())


def test_the_demo_is_still_the_demo_with_hints(saved):
    assert is_demo(load_denoiser(saved(load_file(MODEL_PATH) | hints({0: INT8})), device="cpu").config)


@pytest.mark.parametrize("hint", [b"", b'{"attention": "comfy', b"\xff\xfe\xfd", "comfy_kitchen_int8", [8], None])
def test_a_damaged_hint_is_named(weights, saved, hint):
    with pytest.raises(ValueError, match=r"other\.safetensors: its attention hint transformer_blocks\.1\..* damaged"):
        load(saved(weights | hints({0: INT8, 1: hint})))


@pytest.mark.parametrize("precision", ["int8", "mxfp8"])
def test_convert_keeps_them(weights, saved, tmp_path, caplog, precision):
    kept, path = hints({0: [OTHER, INT8], 1: OTHER}), tmp_path / "new.safetensors"
    source = saved({f"transformer.{key}": x for key, x in (weights | kept).items()})
    assert main(["convert", str(source), str(path), "--precision", precision]) == 0
    torch.testing.assert_close({key: x for key, x in load_file(path).items() if "comfy_attention" in key}, kept)
    assert not caplog.text
