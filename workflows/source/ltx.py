"""The workflows of LTX-2.5: a draft at half size, then a short pass at full size."""

from ...engine.hub.catalog import downloads
from .graph import Link, Node, Workflow
from .parts import custom_sampler, guider, pinned_loader

DRAFT_SIGMAS = "1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875, 0.0"
REFINING_SIGMAS = "0.85, 0.725, 0.4219, 0.0"
GATED = "The files are gated: accept the licence on Hugging Face first."
PROMPT = (
    "A small fishing boat leaves a harbour at dawn. The camera follows it from the pier as gulls rise from the "
    "water. The diesel engine knocks slowly, waves slap the hull, and a bell rings far away."
)


def _models(precision: str) -> dict[str, Node]:
    files = downloads()
    text_encoder = files["gemma4-12b-with-proj-ltx-2.5-comfy-int8-convrot"]
    upscaler = files["ltx-2.5-latent-spatial-upscaler-x2-bf16-1.0"]
    return {
        "model": pinned_loader("ltx-2.5-22b-distilled-transformer-comfy-int8-convrot", precision),
        "text_encoder": Node("CLIPLoader", clip_name=text_encoder, type="ltxv", device="default"),
        "vae": Node("VAELoader", "Load Video VAE", vae_name=files["ltx-2.5-video-vae-bf16"]),
        "audio_vae": Node("VAELoader", "Load Audio VAE", vae_name=files["ltx-2.5-audio-vae-bf16"]),
        "upscaler": Node("LatentUpscaleModelLoader", model_name=upscaler),
    }


def _from_text(note: str, prefix: str, precision: str, width: int, height: int, length: int) -> Workflow:
    """The sides are the draft's."""
    clip, frames, fps, audio_vae = Link("text_encoder"), Link("frames"), Link("fps"), Link("audio_vae")
    request = {
        "prompt": Node("CLIPTextEncode", "Prompt", clip=clip, text=PROMPT),
        "negative": Node("CLIPTextEncode", "Negative (unused at CFG 1)", clip=clip, text=""),
        "frames": Node("PrimitiveInt", "Frames", value=length),
        "fps": Node("PrimitiveFloat", "Frames a second", value=24.0),
        "conditioning": Node("LTXVConditioning", positive=Link("prompt"), negative=Link("negative"), frame_rate=fps),
        "latent": Node("EmptyLTXVLatentVideo", "Draft size", width=width, height=height, length=frames, batch_size=1),
        "audio_latent": Node(
            "LTXVEmptyLatentAudio", audio_vae=audio_vae, frames_number=frames, frame_rate=fps, batch_size=1
        ),
    }
    draft = {
        "noise": Node("RandomNoise", noise_seed=0),
        "guider": guider(Link("model"), "conditioning"),
        "method": Node("KSamplerSelect", sampler_name="euler_ancestral"),
        "draft_sigmas": Node("ManualSigmas", sigmas=DRAFT_SIGMAS),
        "empty": Node("LTXVConcatAVLatent", video_latent=Link("latent"), audio_latent=Link("audio_latent")),
        "draft_sampler": custom_sampler("noise", "draft_sigmas", "empty"),
    }
    refine = {
        "draft": Node("LTXVSeparateAVLatent", av_latent=Link("draft_sampler")),
        "doubled": Node("LTXVLatentUpsampler", samples=Link("draft"), upscale_model=Link("upscaler"), vae=Link("vae")),
        "joined": Node("LTXVConcatAVLatent", video_latent=Link("doubled"), audio_latent=Link("draft", 1)),
        "refining_noise": Node("RandomNoise", noise_seed=1),
        "refining_sigmas": Node("ManualSigmas", sigmas=REFINING_SIGMAS),
        "sampler": custom_sampler("refining_noise", "refining_sigmas", "joined"),
    }
    tiles = {"tile_size": 512, "overlap": 64, "temporal_size": 64, "temporal_overlap": 16}
    # A newer Save Video asks for the codec under the format; an older one ignores that input.
    encoding = {"format": "auto", "format.codec": "auto", "codec": "auto"}
    video = {
        "refined": Node("LTXVSeparateAVLatent", av_latent=Link("sampler")),
        "decode": Node("VAEDecodeTiled", samples=Link("refined"), vae=Link("vae"), **tiles),
        "decode_audio": Node("LTXVAudioVAEDecode", samples=Link("refined", 1), audio_vae=audio_vae),
        "video": Node("CreateVideo", images=Link("decode"), audio=Link("decode_audio"), fps=fps, bit_depth=8),
        "save": Node("SaveVideo", video=Link("video"), filename_prefix=f"QuickDiT/{prefix}", **encoding),
    }
    groups = {"Models": _models(precision), "Prompt": request, "Draft": draft, "Refine": refine, "Video": video}
    return Workflow(f"{note} {GATED}", groups, "0.32")


def text_to_video() -> Workflow:
    note = (
        "**LTX-2.5, text to video with sound.** It drafts at the size that you set, in multiples of 32, then doubles "
        "both sides and refines: 640 x 352 gives 1280 x 704. Frames are a multiple of 8, plus 1."
    )
    return _from_text(note, "ltx", "auto", 640, 352, 121)


def clip_3k() -> Workflow:
    """`int4` is the same 4 bits on every card. `fastest` becomes `int8` on an H100, as `nvfp4` does on an RTX 40."""
    note = (
        "**LTX-2.5 in 3K, for a 24 GB card.** It drafts 10 s at 1536 x 960, then refines at 3072 x 1920, which is "
        "slow: try a prompt with 25 frames first. `int4` halves the weights on any card, and **changes the video**. "
        "Decoding takes 23 GB of RAM besides the models."
    )
    return _from_text(note, "ltx_3k", "int4", 1536, 960, 241)
