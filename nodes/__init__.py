"""The only code that knows ComfyUI."""

from comfy_api.latest import ComfyExtension, io

from .attention import QuickDiTAttention
from .demo import QuickDiTDemo
from .hub_loader import QuickDiTHubLoader
from .loader import QuickDiTLoader
from .qwen_image21.prefix_cache import drop_caches_on_free
from .report import QuickDiTReport

__all__: list[str] = []


class QuickDiTExtension(ComfyExtension):
    async def on_load(self) -> None:
        drop_caches_on_free()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [QuickDiTLoader, QuickDiTHubLoader, QuickDiTAttention, QuickDiTReport, QuickDiTDemo]
