"""The only code that knows ComfyUI."""

from comfy_api.latest import ComfyExtension, io

from .demo import QuickDiTDemo
from .loader import QuickDiTLoader

__all__: list[str] = []


class QuickDiTExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [QuickDiTLoader, QuickDiTDemo]
