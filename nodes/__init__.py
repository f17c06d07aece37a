"""The only code that knows ComfyUI."""

from comfy_api.latest import ComfyExtension, io

from .attention import QuickDiTAttention
from .demo import QuickDiTDemo
from .hub_loader import QuickDiTHubLoader
from .loader import QuickDiTLoader

__all__: list[str] = []


class QuickDiTExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [QuickDiTLoader, QuickDiTHubLoader, QuickDiTAttention, QuickDiTDemo]
