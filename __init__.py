"""QuickDiT: Qwen-Image-2.1 on fused quantized kernels, for ComfyUI."""

__all__: list[str] = []
__version__ = "0.2.0"  # also in pyproject.toml, where the Comfy Registry reads it

WEB_DIRECTORY = "web"  # the editor reads each node's help from docs/<node id>.md in it


async def comfy_entrypoint() -> object:
    """Called by ComfyUI. The import is late so that the engine and the command line work without it."""
    from .nodes import QuickDiTExtension

    return QuickDiTExtension()
