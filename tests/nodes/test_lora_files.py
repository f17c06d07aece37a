"""LoRA files that are wrong, odd or changing, on both routes and through each kind of LoRA node."""

import itertools
import json
import logging
from functools import partial

import pytest
import torch
from safetensors.torch import save

from quickdit.tests.support.ltx_jobs import INT8, in_float32, ltx_graph, with_hook_lora
from quickdit.tests.support.small_jobs import graph
from quickdit.tests.support.workflows import node, through

pytestmark = pytest.mark.usefixtures("ltx_files")
MERGED, BYPASS = "LoraLoaderModelOnly", "LoraLoaderBypassModelOnly"
ROUTES = {"qwen": (partial(graph, steps=1), "attn"), "ltx": (ltx_graph, "attn1")}
_names = itertools.count()


def factors(layer, width=256, rank=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    up, down = (torch.randn(shape, generator=generator) / 8 for shape in ((width, rank), (rank, width)))
    stem = f"diffusion_model.transformer_blocks.{layer}"
    return {f"{stem}.lora_B.weight": up, f"{stem}.lora_A.weight": down}


def applying(job, name, loader=MERGED, strength=1.0):
    return through(job, loader, lora_name=name, strength_model=strength)


def notices(result):
    return [text for text in result.warnings if "LoRA" in text]


@pytest.fixture
def write(comfyui):
    def written(tensors, name=None, **metadata):
        path = comfyui.base / "models" / "loras" / (name or f"file-{next(_names)}.safetensors")
        path.write_bytes(save(tensors, metadata or None))  # in place, where `save_file` makes a new file
        return path.name

    return written


@pytest.fixture(params=ROUTES)
def route(request):
    """Its job, and its blocks' name for attention."""
    return ROUTES[request.param]


@pytest.fixture(params=[(logging.ERROR, 0), (logging.INFO, logging.CRITICAL)], ids=["verbose ERROR", "disabled"])
def quiet_log(comfyui, request):
    level, disable = request.param
    assert comfyui.run({"log": node("StandInLogLevel", level=level, disable=disable)}).error is None
    yield
    comfyui.run({"log": node("StandInLogLevel", level=logging.INFO, disable=0)})


@pytest.mark.parametrize("loader", [MERGED, BYPASS])
@pytest.mark.parametrize("tensors", [factors("0.other_model"), {}], ids=["another model's", "empty"])
def test_a_lora_of_which_nothing_fits_is_an_error(comfyui, write, route, loader, tensors):
    assert "No key of this LoRA fits" in comfyui.run(applying(route[0](), write(tensors), loader)).error


@pytest.mark.parametrize("loader", [MERGED, BYPASS])
def test_the_log_level_hides_no_error_and_no_warning(comfyui, write, route, loader, quiet_log):
    job, attention = route
    other, fitting = factors("0.other_model"), factors(f"0.{attention}.to_q")
    assert "other_model" in comfyui.run(applying(job(), write(other), loader)).error
    assert "other_model" in notices(result := comfyui.run(applying(job(), write(other | fitting), loader)))[0]
    assert "lora key not loaded" not in result.log
    misshapen = {f"diffusion_model.transformer_blocks.0.{attention}.to_q.diff": torch.ones(3)}
    assert "to_q" in comfyui.run(applying(job(), write(misshapen), loader)).error


@pytest.mark.parametrize("precision", ["exact", "int8", pytest.param("int4-a4", marks=pytest.mark.slow)])
def test_on_ltx_wrong_shapes_are_an_error_if_all_are_and_else_named(comfyui, write, precision):
    wrong, fitting = factors("0.attn1.to_k", width=128), factors("1.attn1.to_v") | factors("1.attn1.to_q")
    job = partial(ltx_graph, precision=precision)
    assert "No key of this LoRA fits LTX" in comfyui.run(applying(job(), write(wrong))).error
    assert not notices(comfyui.run(applying(job(), write(fitting))))
    result = comfyui.run(applying(job(), name := write(wrong | fitting)))
    (notice,) = notices(result)
    assert notice.endswith("no effect: diffusion_model.transformer_blocks.0.attn1.to_k.weight")
    if precision == "exact":
        assert torch.equal(result.latent(), comfyui.run(applying(ltx_graph(stock=True), name)).latent())


def test_on_ltx_every_kind_of_adapter_that_fits_gets_no_warning(comfyui, write):
    small = partial(torch.full, fill_value=0.01)
    kinds = {
        "0.attn1.to_q": {"lokr_w1": small((4, 4)), "lokr_w2": small((64, 64))},
        "0.attn1.to_k": {"oft_blocks": small((32, 8, 8)), "alpha": torch.tensor(1.0)},
        "0.attn1.to_v": {"diff": small((256, 256)), "diff_b": small((256,))},
        "1.attn1.to_q": {f"hada_w{i}_{x}": small((256, 4) if x == "a" else (4, 256)) for i in "12" for x in "ab"},
        "1.attn1.to_k": {"dora_scale": torch.ones(256, 1)},
        "1.attn1.to_v": {"oft_blocks": small((2, 32, 8, 8)), "alpha": torch.tensor(1.0)},
    }
    stem = "diffusion_model.transformer_blocks"
    tensors = {f"{stem}.{layer}.{part}": x for layer, parts in kinds.items() for part, x in parts.items()}
    result = comfyui.run(applying(ltx_graph(), name := write(tensors | factors("1.attn1.to_k"))))
    assert (result.error, notices(result)) == (None, [])
    stocks_log = comfyui.run(applying(ltx_graph(INT8, stock=True), name)).log  # in bf16, 0.30 fails to merge an OFT
    assert ("ERROR" in result.log) == ("ERROR" in stocks_log)


def test_a_hook_lora_is_checked_too_but_its_text_encoders_keys_are_not_missed(comfyui, write):
    def run(tensors):
        return comfyui.run(with_hook_lora(ltx_graph(in_float32(comfyui), precision="exact"), write(tensors)))

    assert "No key of this LoRA fits" in run(factors("0.other_model")).error
    for others in ({}, factors("0.attn1.to_q")):
        result = run({"text_encoders.layer.diff": torch.ones(2)} | others)
        assert (result.error, notices(result)) == (None, [])


@pytest.mark.parametrize("loader", [MERGED, BYPASS])
def test_a_nan_in_a_lora_is_named(comfyui, write, route, loader):
    job, attention = route
    tensors = factors(f"1.{attention}.to_q")
    tensors[key := next(iter(tensors))][3, 3] = torch.nan
    assert f"holds NaN or infinity in {key}" in comfyui.run(applying(job(), write(tensors), loader)).error


def test_a_model_of_comfyuis_own_loader_is_left_alone(comfyui, write):
    result = comfyui.run(applying(ltx_graph(stock=True), write(factors("0.other_model"))))
    assert (result.error, result.shown) == (None, [])


@pytest.mark.parametrize("rank", [8, pytest.param(1, marks=pytest.mark.slow)], ids=["same size", "shorter"])
def test_a_lora_that_is_overwritten_stays_the_old_one(comfyui, write, route, rank):
    job, attention = route

    def both_blocks(**options):
        return factors(f"0.{attention}.to_v", **options) | factors(f"1.{attention}.to_v", **options)

    def run(name, strength):
        return comfyui.run(applying(applying(job(), name, strength=strength), second)).latent()

    second, kept = write(factors(f"1.{attention}.to_v", seed=1)), write(both_blocks())
    expected = [run(kept, strength) for strength in (1.0, 0.5)]
    name = write(both_blocks())
    assert comfyui.run(applying(job(), name)).error is None
    write(both_blocks(seed=2, rank=rank), name)
    assert torch.equal(run(name, 1.0), expected[0])
    assert torch.equal(run(name, 0.5), expected[1])


def header(**settings):
    return {"lora_adapter_metadata": json.dumps({f"transformer.{name}": x for name, x in settings.items()})}


def test_an_alpha_in_the_header_changes_nothing_and_gets_a_notice(comfyui, write, route):
    job, attention = route
    tensors = factors(f"0.{attention}.to_q")
    name = write(tensors, **header(lora_alpha=32, r=8))
    result = comfyui.run(applying(job(), name))
    assert torch.equal(result.latent(), comfyui.run(applying(job(), write(tensors))).latent())
    for notice, *_ in (notices(result), notices(comfyui.run(applying(job(), name, BYPASS)))):
        assert "alpha 32 and rank 8" in notice
        assert notice.endswith("set its strength to 4.")


@pytest.mark.parametrize(
    "metadata, has_alpha, ending",
    [
        (header(lora_alpha=8, r=4, use_rslora=True), False, "strength to 4."),
        (header(lora_alpha=8, r=8, alpha_pattern={"to_q": 2}), False, "made for ComfyUI."),
        (header(lora_alpha=8, r=8, alpha_pattern={"to_q": 2}, rank_pattern={"to_q": 2}), False, None),
        (header(lora_alpha=8, r=8), False, None),
        (header(lora_alpha=32, r=8), True, None),
        ({"lora_adapter_metadata": "no JSON"}, False, None),
    ],
)
def test_the_notice_comes_only_where_the_header_means_another_strength(comfyui, write, metadata, has_alpha, ending):
    alpha = {"diffusion_model.transformer_blocks.0.attn.to_q.alpha": torch.tensor(32.0)} if has_alpha else {}
    result = comfyui.run(applying(graph(steps=1), write(factors("0.attn.to_q") | alpha, **metadata)))
    assert result.error is None
    assert [notice.endswith(ending) for notice in notices(result)] == [True] * bool(ending)


def test_attention_hints_are_no_misfits_and_no_lora(comfyui, write, route):
    job, attention = route
    text = torch.tensor(list(b'{"attention": "comfy_kitchen_int8"}'), dtype=torch.uint8)
    hint = {f"diffusion_model.transformer_blocks.0.{attention}.comfy_attention.config": text}
    result = comfyui.run(applying(job(), write(factors(f"0.{attention}.to_q") | hint)))
    assert (result.error, notices(result)) == (None, [])
    assert "No key of this LoRA fits" in comfyui.run(applying(job(), write(factors("0.other_model") | hint))).error


def test_a_bypass_lora_that_a_later_one_displaces_is_warned_of(comfyui, write, route):
    job, attention = route
    first, second = (write(factors(f"0.{attention}.{layer}")) for layer in ("to_v", "to_k"))
    for graph_, warned in (
        (applying(job(), first, BYPASS), False),
        (applying(applying(job(), first, BYPASS), second, BYPASS), True),
    ):
        result = comfyui.run(graph_)
        assert result.error is None and ["only the last of several" in x for x in notices(result)] == [True] * warned


def test_a_bypass_lora_of_a_wrong_shape_is_named(comfyui, write):
    def older(layer):
        stem = f"diffusion_model.transformer_blocks.0.{layer}"
        return {f"{stem}.lora_A.weight": torch.ones(4, 3072), f"{stem}.lora_B.weight": torch.ones(3072, 4)}

    assert "for the older, 3072-wide" in comfyui.run(applying(graph(), write(older("attn.to_q")), BYPASS)).error
    fitting = factors("0.attn1.to_v")
    partly, alone = (
        comfyui.run(applying(ltx_graph(), write(x), BYPASS)) for x in (fitting | older("attn1.to_q"), fitting)
    )
    assert torch.equal(partly.latent(), alone.latent()) and "do not fit" in notices(partly)[0]
