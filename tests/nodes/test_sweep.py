"""Every node of this ComfyUI that takes a MODEL and gives one, at its defaults, on Qwen and on LTX.

For Qwen, stock is ComfyUI's own patcher around diffusers' model, since 0.30 has no module for it.
"""

import pytest
import torch
from safetensors.torch import load_file, save_file

from quickdit.tests.support.ltx_jobs import FLOAT, ltx_graph
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.small_jobs import graph
from quickdit.tests.support.workflows import node, through

LORA, MERGED = "sweep.safetensors", "sweep-merged.safetensors"
LAYERS = {
    "qwen": ("small.safetensors", "transformer_blocks.0.attn.to_v"),
    "ltx": (FLOAT, "transformer_blocks.0.attn1.to_v"),
}
LORAS = "LoraLoader LoraLoaderModelOnly LoraModelLoader LoraLoaderBypass LoraLoaderBypassModelOnly"
MERGES = "Simple Blocks SD1 SD2 SDXL SD3_2B Auraflow Flux1 SD35_Large MochiPreview LTXV Cosmos7B Cosmos14B WAN2_1"
MERGES += " CosmosPredict2_2B CosmosPredict2_14B QwenImage Krea2"
# What each does on Qwen and on LTX. "noticed" is no change, with a notice. "fails" is stock's own error.
OUTCOMES = {
    ("changes", "changes"): f"""{LORAS} LatentApplyOperationCFG CFGOverride ModelSamplingDiscrete ModelSamplingSD3
        ModelSamplingContinuousEDM ModelSamplingContinuousV ModelSamplingStableCascade ModelSamplingAuraFlow Mahiro APG
        ModelSamplingFlux ModelSamplingLTXV Epsilon_Scaling TemporalScoreRescaling MiniMaxH3SigmaShift CFGZeroStar
        CFGNorm TCFG""",
    ("changes", "fails"): "RescaleCFG VideoLinearCFGGuidance VideoTriangleCFGGuidance",
    ("same", "same"): """ModelComputeDtype DifferentialDiffusion UNetSelfAttentionMultiply UNetCrossAttentionMultiply
        UNetTemporalAttentionMultiply SkipLayerGuidanceSD3 SkipLayerGuidanceDiT MultiGPU_WorkUnits SelectModelDevice
        ContextWindowsManual WanContextWindowsManual LTXVContextWindows ChromaRadianceOptions EasyCache LazyCache
        wanBlockSwap ARVideoI2V LTXVReferenceAudio""",
    ("same", "changes"): "FreSca",
    ("same", "fails"): "PerpNeg",
    ("noticed", "same"): """PatchModelAddDownscale PerturbedAttentionGuidance SkipLayerGuidanceDiTSimple NAGuidance
        ScaleROPE FluxKVCache QwenImageDiffsynthControlnet""",
    ("refused", "same"): "HypernetworkLoader TomePatchModel HyperTile TorchCompileModel "
    + " ".join(f"ModelMerge{name}" for name in MERGES.split()),
    ("refused", "changes"): "ModelMergeAdd ModelMergeSubtract",
    ("fails", "changes"): "RenormCFG",
    # The last seven need another model's weights, and get mere stand-ins.
    ("fails", "fails"): """FreeU FreeU_V2 ModelNoiseScale SelfAttentionGuidance HiDreamO1PatchSeamSmoothing
        TripoSplatSamplingPreview WanInfiniteTalkToVideo WanUni3CControlnetApply USOStyleReference SUPIRApply
        AnimaLLLiteApply ZImageFunControlnet""",
}
CLASSIFIED = {name.replace("Epsilon_", "Epsilon "): both for both, names in OUTCOMES.items() for name in names.split()}


@pytest.fixture(scope="module")
def model_nodes(comfyui):
    def takes_and_gives_one(info):
        return "MODEL" in info["output"] and "MODEL" in (
            x[0] for kind in info["input"].values() if isinstance(kind, dict) for x in kind.values()
        )

    (comfyui.base / "models" / "loras" / LORA).touch()
    (comfyui.base / "models" / "hypernetworks").mkdir(exist_ok=True)
    save_file({"unused": torch.zeros(1)}, comfyui.base / "models" / "hypernetworks" / "empty.safetensors")
    listed = comfyui.request("/object_info")
    return {
        name: info
        for name, info in listed.items()
        if takes_and_gives_one(info) and not name.startswith(("StandIn", "QuickDiT"))
    }


def applied(job, name, info):
    inputs, links = {}, {"MODEL": job["sampler"]["inputs"]["model"], "CONDITIONING": ["negative", 0]}
    for key, (kind, *settings) in info["input"]["required"].items():
        settings = settings[0] if settings else {}
        options = kind if isinstance(kind, list) else settings.get("options")
        if key == "lora_name":
            inputs[key] = LORA
        elif key == "backend":
            inputs[key] = "cudagraphs"  # the other compiles for minutes
        elif "default" in settings:
            inputs[key] = settings["default"]
        elif options:
            inputs[key] = options[0]["key"] if isinstance(options[0], dict) else options[0]
        elif kind in links:
            inputs[key] = links[kind]
        else:
            is_operation = kind == "LATENT_OPERATION"
            made = (
                node("LatentOperationTonemapReinhard", multiplier=1.0)
                if is_operation
                else node("StandInInput", kind=kind)
            )
            job, inputs[key] = job | {key + " input": made}, [key + " input", 0]
    sampler = node("KSampler", **job["sampler"]["inputs"] | {"model": ["swept", info["output"].index("MODEL")]})
    return job | {"swept": node(name, **inputs), "sampler": sampler}


def jobs(model, stocks_file="small.safetensors", **options):
    """Ours and stock's."""
    if model == "ltx":
        both = ltx_graph(precision="exact"), ltx_graph(stock=True)
    else:
        loader = node("UNETLoader", unet_name="small.safetensors", weight_dtype="default")
        stock = {"loader": loader, "model": node("StandInByDiffusers", model=["loader", 0], name=stocks_file)}
        both = graph(precision="exact", **options), graph(**options) | stock
    return [job | {"sampler": node("KSampler", **job["sampler"]["inputs"] | {"cfg": 4.0})} for job in both]


@pytest.fixture(scope="module", params=LAYERS)
def plain(request, comfyui, model_nodes, ltx_files):
    """The model, and its result without any such node. It leaves a LoRA for it, also merged into a file."""
    (file, layer), path = LAYERS[request.param], comfyui.base / "models" / "loras" / LORA
    weights = load_file(comfyui.models / file)
    weight = weights[f"{layer}.weight"].float()
    down, up = torch.randn(4, weight.shape[1]) * weight.std(), torch.randn(len(weight), 4)
    path.unlink()
    save_file({f"diffusion_model.{layer}.lora_A.weight": down, f"diffusion_model.{layer}.lora_B.weight": up}, path)
    if request.param == "qwen":
        save_file(weights | {f"{layer}.weight": weight + up @ down}, comfyui.models / MERGED)
    return request.param, comfyui.run(jobs(request.param)[0]).latent()


def test_every_node_is_classified(model_nodes):
    assert model_nodes and model_nodes.keys() - CLASSIFIED.keys() == set()


def outcome_of(ours, stock, plain):
    if ours.error and "QuickDiT does not support" in ours.error:
        return "refused"
    if ours.error or stock.error:
        assert (ours.error or "").replace("DenoiserModule", "ByDiffusers") == stock.error
        return "fails"
    assert relative_error(ours.latent(), stock.latent()) < 1e-4
    is_same, warnings = relative_error(ours.latent(), plain) < 1e-4, [x for x in ours.warnings if "cache off" not in x]
    assert all(is_same and "Qwen-Image-2.1 ignores" in warning for warning in warnings)
    return "noticed" if warnings else "same" if is_same else "changes"


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSIFIED)
def test_it_does_what_it_does_in_stock_or_is_refused_by_name(comfyui, model_nodes, plain, name):
    ours, stock = (applied(job, name, model_nodes[name]) for job in jobs(plain[0]))
    if plain[0] == "qwen" and name in LORAS.split():  # ComfyUI cannot patch diffusers' layers
        stock = jobs("qwen", MERGED)[1]
    expected = CLASSIFIED[name][plain[0] == "ltx"]
    assert outcome_of(comfyui.run(ours), None if expected == "refused" else comfyui.run(stock), plain[1]) == expected


@pytest.mark.parametrize(
    "name, options", [("SkipLayerGuidanceDiT", {"steps": 10}), ("SelfAttentionGuidance", {"side": 64})]
)
def test_guidance_that_acts_only_at_some_steps_or_sizes_gives_stocks_result_and_a_notice(
    comfyui, model_nodes, name, options
):
    ours, stock = (comfyui.run(applied(job, name, model_nodes[name])) for job in jobs("qwen", **options))
    assert outcome_of(ours, stock, stock.latent()) == "noticed"


def test_another_compute_dtype_gets_a_notice(comfyui):
    ours, own = (comfyui.run(through(graph(), "ModelComputeDtype", dtype=dtype)) for dtype in ("fp16", "fp32"))
    assert ["ignores Model Compute Dtype" in text for text in ours.warnings + own.warnings] == [True]
    assert torch.equal(ours.latent(), own.latent())
