"""The workflow of the built-in model."""

from ...demo import PICTURE_SIDE, prompts
from .graph import Link, Node, Workflow
from .parts import euler_sampler


def demo() -> Workflow:
    note = (
        "**Press Run: there is nothing to download.** This is QuickDiT's tiny built-in model, not Qwen-Image-2.1, "
        f"on the same engine. It draws {PICTURE_SIDE} x {PICTURE_SIDE} pictures, and knows {prompts.VOCABULARY}. "
        "It draws one shape, and the QuickDiT node lists the words that it cannot draw. To edit a picture of any size, "
        "lead it through VAE Encode into a Reference Latent after the prompt."
    )
    clip = Link("model", 1)
    groups = {
        "Model": {"model": Node("QuickDiTDemo", precision="auto", attention="auto")},
        "Prompt": {
            "prompt": Node("CLIPTextEncode", "Prompt", clip=clip, text="an orange triangle on a white background"),
            "negative": Node("CLIPTextEncode", "Negative (unused at CFG 1)", clip=clip, text=""),
            "latent": Node("EmptyLatentImage", width=PICTURE_SIDE, height=PICTURE_SIDE, batch_size=1),
        },
        "Sample": {"sampler": euler_sampler(Link("model"), Link("prompt"), Link("negative"), Link("latent"), 12)},
        "Picture": {
            "decode": Node("VAEDecode", samples=Link("sampler"), vae=Link("model", 2)),
            "enlarge": Node("ImageScaleBy", image=Link("decode"), upscale_method="nearest-exact", scale_by=4.0),
            "save": Node("SaveImage", images=Link("enlarge"), filename_prefix="QuickDiT/demo"),
        },
    }
    return Workflow(note, groups, "0.30")
