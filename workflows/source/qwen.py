"""The workflows of Qwen-Image-2.1."""

from collections.abc import Sequence

from ...engine.hub.catalog import downloads
from .graph import Link, Node, Workflow
from .parts import custom_sampler, euler_sampler, guider, pinned_loader

BASE, TURBO = "qwen_image_2.1_int8_convrot", "qwen_image_2.1_turbo_int8_convrot"
STEPS, SIDE = 25, 1024
TURBO_SIGMAS = "1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568, 0.0"
LIGHTHOUSE = (
    "A stone lighthouse on a basalt coast at dawn, low mist over the water, a wooden sign by the path that reads "
    '"NORTH POINT", photographed on medium-format film'
)


def _models(name: str = BASE, precision: str = "auto", cache_device: str = "auto") -> dict[str, Node]:
    text_encoder = downloads()["qwen3vl_8b_int8_convrot"]
    return {
        "model": pinned_loader(name, precision),
        "cache": Node("QwenImage21Cache", model=Link("model"), device=cache_device, dtype="default"),
        "text_encoder": Node("CLIPLoader", clip_name=text_encoder, type="qwen_image", device="default"),
        "vae": Node("VAELoader", vae_name=downloads()["qwen_image_2.1_vae_bf16"]),
    }


def _encode(prompt: str, **sockets: Link) -> Node:
    widgets = {"prompt": prompt, "negative_prompt": "", "resolution": SIDE}
    return Node("TextEncodeQwenImage21", clip=Link("text_encoder"), **sockets, **widgets)


def _prompt_and_size(prompt: str) -> dict[str, Node]:
    return {"prompt": _encode(prompt), "latent": Node("EmptyLatentImage", width=SIDE, height=SIDE, batch_size=1)}


def _sampling(latent: Link) -> dict[str, Node]:
    return {"sampler": euler_sampler(Link("cache"), Link("prompt", 0), Link("prompt", 1), latent, STEPS)}


def _saved_picture(prefix: str) -> dict[str, Node]:
    return {
        "decode": Node("VAEDecode", samples=Link("sampler"), vae=Link("vae")),
        "save": Node("SaveImage", images=Link("decode"), filename_prefix=f"QuickDiT/{prefix}"),
    }


def _from_text(note: str, prompt: str, prefix: str, models: dict[str, Node]) -> Workflow:
    groups = {"Models": models, "Prompt": _prompt_and_size(prompt), "Sample": _sampling(Link("latent"))}
    return Workflow(note, groups | {"Picture": _saved_picture(prefix)}, "0.37.2")


def _from_pictures(note: str, prompt: str, prefix: str, files: Sequence[str]) -> Workflow:
    pictures = {f"image_{n}": Node("LoadImage", f"Image {n}", image=file) for n, file in enumerate(files, 1)}
    sockets = {f"images.{name}": Link(name) for name in pictures}
    groups = {
        "Models": _models(),
        "Your pictures": pictures,
        "Prompt": {"prompt": _encode(prompt, **sockets, vae=Link("vae"))},
        "Sample": _sampling(Link("prompt", 2)),
        "Picture": _saved_picture(prefix),
    }
    return Workflow(note, groups, "0.37")


def text_to_image() -> Workflow:
    note = (
        "**Qwen-Image-2.1, text to image.** Keep the sides at multiples of 32; the model goes up to 2048 x 2048. "
        "The negative prompt counts only above CFG 1, which doubles the time."
    )
    return _from_text(note, LIGHTHOUSE, "text_to_image", _models())


def turbo() -> Workflow:
    note = "**Qwen-Image-2.1 Turbo, in 8 steps.** The sigmas and CFG 1 belong to this model: leave them as they are."
    sampling = {
        "noise": Node("RandomNoise", noise_seed=0),
        "guider": guider(Link("cache"), "prompt"),
        "method": Node("KSamplerSelect", sampler_name="euler"),
        "sigmas": Node("ManualSigmas", sigmas=TURBO_SIGMAS),
        "sampler": custom_sampler("noise", "sigmas", "latent"),
    }
    groups = {"Models": _models(TURBO), "Prompt": _prompt_and_size(LIGHTHOUSE), "Sample": sampling}
    return Workflow(note, groups | {"Picture": _saved_picture("turbo")}, "0.39")


def edit() -> Workflow:
    note = (
        "**Edit with several references.** Choose your own three pictures. The first is edited and sets the shape "
        "of the result; the prompt calls them `<image1>`, `<image2>` and so on, up to 16. A new seed reuses the "
        "work on prompt and pictures. If a result of exactly 1024 x 1024 speckles, change `resolution`."
    )
    prompt = "Put the chair from <image2> by the window in <image1>, and stand the lamp from <image3> beside it."
    return _from_pictures(note, prompt, "edit", ["room.png", "chair.png", "lamp.png"])


def transparent() -> Workflow:
    note = (
        "**A picture with an alpha channel.** The prompt's first and last sentences are the model's cue for "
        "transparency: change only what is between them. The saved PNG keeps the alpha."
    )
    prompt = (
        "This is an RGBA format image with transparency. A glass teapot of green tea, with steam rising from its "
        "spout. The image has an alpha channel and a transparent background."
    )
    return _from_text(note, prompt, "transparent", _models())


def remove_background() -> Workflow:
    note = (
        "**Background removal.** Choose a picture. The model draws its subject anew with an alpha channel, at about "
        "`resolution` squared pixels; 0 keeps the picture's own size. The saved PNG keeps the alpha."
    )
    return _from_pictures(note, "Remove the background, and output a PNG image", "cutout", ["example.png"])


def low_vram() -> Workflow:
    note = (
        "**For a small card.** `int4` holds the weights in about 4 GiB, at some cost in accuracy, and the cache "
        "node keeps the prompt's cache in RAM. Blocks that still do not fit stream from RAM. The same two settings "
        "work in the other Qwen-Image-2.1 workflows."
    )
    return _from_text(note, LIGHTHOUSE, "low_vram", _models(precision="int4", cache_device="cpu"))


def fastest() -> Workflow:
    note = (
        "**As fast as your card goes.** `fastest` computes in 4 bits on an RTX card: `nvfp4` on RTX 50, and `int4-a4` "
        "on RTX 30 and 40. **4 bits change the picture**, and very small text smears. Choose `auto` to see the same "
        "seed in 8 bits."
    )
    return _from_text(note, LIGHTHOUSE, "fastest", _models(precision="fastest"))
