"""A workflow as nodes in titled groups, apart from either of ComfyUI's formats."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ...engine.hub.catalog import Download
from ...engine.hub.pin_list import as_text

PINS = "pins"  # the one node outside the groups
# A type alone is also the output's name.
OUTPUTS = {
    "CFGGuider": "GUIDER",
    "CLIPLoader": "CLIP",
    "CLIPTextEncode": "CONDITIONING",
    "CreateVideo": "VIDEO",
    "EmptyLatentImage": "LATENT",
    "EmptyLTXVLatentVideo": "LATENT",
    "ImageScaleBy": "IMAGE",
    "KSampler": "LATENT",
    "KSamplerSelect": "SAMPLER",
    "LatentUpscaleModelLoader": "LATENT_UPSCALE_MODEL",
    "LoadImage": "IMAGE MASK",
    "LTXVAudioVAEDecode": "Audio:AUDIO",
    "LTXVConcatAVLatent": "latent:LATENT",
    "LTXVConditioning": "positive:CONDITIONING negative:CONDITIONING",
    "LTXVEmptyLatentAudio": "Latent:LATENT",
    "LTXVLatentUpsampler": "LATENT",
    "LTXVSeparateAVLatent": "video_latent:LATENT audio_latent:LATENT",
    "ManualSigmas": "SIGMAS",
    "PrimitiveFloat": "FLOAT",
    "PrimitiveInt": "INT",
    "QuickDiTDemo": "MODEL CLIP VAE",
    "QuickDiTLoader": "MODEL",
    "QuickDiTPins": "",
    "QuickDiTReport": "text:STRING",
    "QwenImage21Cache": "MODEL",
    "RandomNoise": "NOISE",
    "SamplerCustomAdvanced": "output:LATENT denoised_output:LATENT",
    "SaveImage": "images:IMAGE",
    "SaveVideo": "video:VIDEO",
    "TextEncodeQwenImage21": "positive:CONDITIONING negative:CONDITIONING latent:LATENT",
    "VAEDecode": "IMAGE",
    "VAEDecodeTiled": "IMAGE",
    "VAELoader": "VAE",
}


class Link(NamedTuple):
    node: str
    slot: int = 0


class Node:
    """Inputs are in the order of the node's sockets and widgets. A `Download` stands for its file's name."""

    def __init__(self, kind: str, title: str | None = None, /, **inputs: Any) -> None:
        self.kind, self.title = kind, title
        self.downloads = [value for value in inputs.values() if isinstance(value, Download)]
        self.inputs = {name: file_name(x) if isinstance(x, Download) else x for name, x in inputs.items()}
        self.links = {name: value for name, value in inputs.items() if isinstance(value, Link)}
        self.outputs = [(output.split(":")[0], output.split(":")[-1]) for output in OUTPUTS[kind].split()]


@dataclass
class Workflow:
    note: str
    groups: dict[str, dict[str, Node]]  # left to right; a node comes after those that feed it
    comfyui: str  # the oldest version that runs it
    nodes: dict[str, Node] = field(init=False)
    downloads: list[Download] = field(init=False)

    def __post_init__(self) -> None:
        self.nodes = {name: node for group in self.groups.values() for name, node in group.items()}
        self.downloads = [download for node in self.nodes.values() for download in node.downloads]
        if self.downloads:
            self.nodes[PINS] = Node("QuickDiTPins", pins=as_text({x.target: x.sha256 for x in self.downloads}))

    def api_format(self) -> dict[str, Any]:
        return {name: {"class_type": node.kind, "inputs": node.inputs} for name, node in self.nodes.items()}


def file_name(download: Download) -> str:
    return PurePosixPath(download.target).name
